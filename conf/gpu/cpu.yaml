# No GPU: ranks run on the CPU and talk over gloo. It checks numbers and says nothing of GPU speed.
name: cpu # the generation
precision: fp32 # what precision=auto stands for
flash_attention: false # whether it can run cuDNN's fused attention
tuning_seq_len: 256
