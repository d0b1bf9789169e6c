# Turn the transfers between pipeline stages into send/recv pairs, so that a stage computes while
# its output travels. From JAX's GPU performance tips, whose threshold does nothing without the
# second flag. Costs a copy of the activation. Stages must form a chain: a ring fails to compile.
defaults:
  - overlap
  - _self_
flags:
  xla_gpu_collective_permute_decomposer_threshold: 1024
  xla_gpu_enable_pipelined_p2p: true
