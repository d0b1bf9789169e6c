# @package _global_
# For a GPU with 38 GiB or more.
model:
  name: llama_1b
  vocab: 32000
  width: 2048
  layers: 20
  heads: 16
  kv_heads: 8
  mlp_width: 5632
train:
  seq_len: 2048
  batch_per_device: 8
