# @package _global_
# The shape of Meta's Llama 3 8B.
model:
  name: llama3_8b
  vocab: 128256
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  rope_theta: 500000.0
train:
  seq_len: 8192
  batch_per_device: 1
