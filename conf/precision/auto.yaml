# The gpu group's choice: bf16 from Ampere on, fp32 on older GPUs and on CPU.
name: ${gpu.precision}
reduce: ${.name}
