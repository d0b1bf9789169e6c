# @package _global_
# Under a million parameters, on bytes: for the CPU.
model:
  name: tiny
  vocab: 256
  width: 128
  layers: 4
  heads: 8
  kv_heads: 4
  mlp_width: 384
train:
  seq_len: 128
  batch_per_device: 4
  learning_rate: 3.0e-3
