# Tell the scheduler that there is less memory, so that it gives up overlap to save some. From JAX's
# GPU performance tips (XLA's default is 95). It matters only for a step near the memory limit.
# Costs exposed communication, and recomputation that XLA adds by itself.
flags:
  xla_gpu_memory_limit_slop_factor: 60
