# Compute capability 9.0 (H100, H200). XLA turns the latency hiding scheduler on by itself.
# CUDA_DEVICE_MAX_CONNECTIONS=1 shows in no compile, so it is left to xla=toolbox and to bench.
name: hopper
precision: bf16
flash_attention: true
