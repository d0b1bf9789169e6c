# @package _global_
# What model.pretrained chooses: settings that suit fine-tuning. Its config.json gives the sizes.
model:
  name: pretrained
  vocab: 1
  width: 2
  layers: 1
  heads: 1
  kv_heads: 1
  mlp_width: 1
train:
  seq_len: ${gpu.tuning_seq_len}
  batch_per_device: 1
  learning_rate: 2.0e-5
  warmup_steps: 10
  weight_decay: 0.0
