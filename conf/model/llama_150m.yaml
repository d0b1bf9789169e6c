# @package _global_
# For a GPU with 8 GiB.
model:
  name: llama_150m
  vocab: 32000
  width: 768
  layers: 16
  heads: 12
  kv_heads: 4
  mlp_width: 2048
train:
  seq_len: 1024
  batch_per_device: 4
