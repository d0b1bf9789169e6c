# Compute capability 8.0 to 8.7 (A100, A10, RTX 30).
# XLA leaves the latency hiding scheduler off here until asked.
name: ampere
precision: bf16
flash_attention: true
flags:
  xla_gpu_enable_latency_hiding_scheduler: true
