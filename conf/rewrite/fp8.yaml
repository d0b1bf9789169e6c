# All of fast, and wide linear layers in FP8, but for the head. From Ada on. Their operands keep 3
# or 4 bits of precision, so neither fast nor auto includes it.
bf16: true
flash: true
activations: true
select: true
fp8: true
