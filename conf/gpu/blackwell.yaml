# Compute capability 10 to 12 (B200, GB10, RTX 50). XLA turns the scheduler on by itself for
# 10.x, but not for the workstation chips. NVIDIA reports CUDA_DEVICE_MAX_CONNECTIONS=1 as slower here.
name: blackwell
precision: bf16
flash_attention: true
flags:
  xla_gpu_enable_latency_hiding_scheduler: true
