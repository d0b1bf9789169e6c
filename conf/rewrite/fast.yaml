# Both bf16 and flash. Activations stay in bf16 between matmuls, and the loss picks its labels by a
# select, whose gradient needs no fp32 copy of the logits.
bf16: true
flash: true
activations: true
select: true
