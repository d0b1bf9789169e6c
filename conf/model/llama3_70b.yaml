# @package _global_
# The shape of Meta's Llama 3 70B.
model:
  name: llama3_70b
  vocab: 128256
  width: 8192
  layers: 80
  heads: 64
  kv_heads: 8
  mlp_width: 28672
  rope_theta: 500000.0
train:
  seq_len: 8192
  batch_per_device: 1
