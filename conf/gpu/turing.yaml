# Compute capability 7.5 (T4, RTX 20). No bf16 and no cuDNN flash attention.
# XLA leaves the latency hiding scheduler off here until asked.
name: turing
precision: fp32
flash_attention: false
flags:
  xla_gpu_enable_latency_hiding_scheduler: true
