# Attention in the differentiated function becomes cuDNN's, in bf16. Each match is first compared
# with what it replaces.
flash: true
