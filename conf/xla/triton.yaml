# Offer every matmul that Triton supports to the autotuner. From JAX's GPU performance tips.
# This is XLA's default today, so it changes nothing unless something else turned it off.
# Costs compile time.
flags:
  xla_gpu_enable_triton_gemm: true
  xla_gpu_triton_gemm_any: true
