# Large fp32 matmuls and convolutions of the differentiated function run in bf16. Their inputs and
# results keep 8 bits of precision; docs/rewrite.md says where that hurts.
bf16: true
