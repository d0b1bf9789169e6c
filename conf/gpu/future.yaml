# A GPU newer than jaxrig knows: XLA's own defaults, and attention that needs no cuDNN kernel.
# Try model.attention=cudnn.
name: future
precision: bf16
flash_attention: false
