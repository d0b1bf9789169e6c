# Compute in float32. From Ampere on, JAX multiplies it as TF32 unless told otherwise.
name: fp32
reduce: fp32
