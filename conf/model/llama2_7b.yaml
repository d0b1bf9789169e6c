# @package _global_
# The shape of Meta's Llama 2 7B.
model:
  name: llama2_7b
  vocab: 32000
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 32
  mlp_width: 11008
train:
  seq_len: 4096
  batch_per_device: 2
