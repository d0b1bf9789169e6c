# Compute in bfloat16 on fp32 master weights. From JAX's GPU performance tips.
name: bf16
reduce: bf16 # the dtype in which gradients cross devices; fp32 doubles that traffic
