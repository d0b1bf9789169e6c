# JAX's optimization level O1: the scheduler, collective pipelining and loop double buffering in one
# switch. From XLA's "effort levels". Costs compile time and memory; thresholds stay at the default.
env:
  JAX_OPTIMIZATION_LEVEL: O1
