# What suits every host. To NCCL, -2 means "the default size"; JAX's GPU performance tips set both,
# and stating them overrides a system-wide nccl.conf. WARN makes NCCL say why it fails.
env:
  NCCL_DEBUG: WARN
  NCCL_LL_BUFFSIZE: -2
  NCCL_LL128_BUFFSIZE: -2
