# All of bf16, flash, activations and select.
bf16: true
flash: true
activations: true
select: true
