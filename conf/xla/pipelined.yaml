# Fetch the next layer's weights, and reduce the last one's gradients, while this layer computes.
# Needs scanned layers. Costs one more layer of weights and of gradients in memory.
# From JAX's GPU performance tips, whose single flag XLA has split in three.
defaults:
  - overlap
  - combined
  - _self_
flags:
  xla_gpu_pipeline_all_gather: "on"
  xla_gpu_pipeline_reduce_scatter: "on"
  xla_gpu_pipeline_all_reduce: "on"
