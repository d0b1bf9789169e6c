# Run collectives beside compute, with the latency hiding scheduler. From JAX's GPU performance tips.
# XLA does this unasked on H100 and B200. Costs memory for the buffers in flight.
flags:
  xla_gpu_enable_latency_hiding_scheduler: true
