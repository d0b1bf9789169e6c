# Compute capability 8.9 (L4, L40S, RTX 40).
# XLA leaves the latency hiding scheduler off here until asked.
name: ada
precision: bf16
flash_attention: true
flags:
  xla_gpu_enable_latency_hiding_scheduler: true
