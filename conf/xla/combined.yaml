# Send one layer's weights, or gradients, as one collective. From JAX's GPU performance tips.
# Costs memory, and the layer cannot start until all of it has arrived. The sizes are computed from
# the model, dtype and layout; XLA counts each collective by its output.
flags:
  xla_gpu_all_gather_combine_threshold_bytes: layer_all_gather_bytes
  xla_gpu_reduce_scatter_combine_threshold_bytes: layer_reduce_scatter_bytes
  xla_gpu_all_reduce_combine_threshold_bytes: layer_all_reduce_bytes
  # Otherwise only weights that are sharded on the same axis travel together.
  xla_gpu_enable_all_gather_combine_by_dim: false
  xla_gpu_enable_reduce_scatter_combine_by_dim: false
