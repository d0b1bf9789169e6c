# Both bf16 and flash.
bf16: true
flash: true
