# Profile the first steps, then compile again with the measured latencies. From JAX's GPU
# performance tips. Costs a second compile, clashes with other profilers, and shows in no plan.
defaults:
  - overlap
  - _self_
env:
  JAX_ENABLE_PGLE: true
