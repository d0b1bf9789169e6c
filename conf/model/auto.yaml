# The largest model whose floor one GPU's memory reaches, in GiB. The CPU counts as 0, and a GPU
# that does not tell its memory as 8.
floors:
  tiny: 0
  llama_150m: 7
  llama_400m: 20
  llama_1b: 38
