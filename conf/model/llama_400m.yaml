# @package _global_
# For a GPU with 20 GiB.
model:
  name: llama_400m
  vocab: 32000
  width: 1024
  layers: 24
  heads: 16
  kv_heads: 8
  mlp_width: 3584
train:
  seq_len: 2048
  batch_per_device: 4
