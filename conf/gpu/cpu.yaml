# No GPU: ranks run on the CPU and talk over gloo. It checks numbers and says nothing of GPU speed.
name: cpu
precision: fp32
flash_attention: false
