# Allow all three protocols, LL128 among them. From JAX's GPU performance tips.
# Only for one host whose GPUs are joined by NVLink: elsewhere, forcing LL128 can corrupt data.
defaults:
  - base
  - _self_
env:
  NCCL_PROTO: SIMPLE,LL,LL128
