# The best known set for this GPU, model and layout.
defaults:
  - pipelined@rules.pipelined
  - _self_
rules:
  pipelined:
    when: { platform: gpu, devices: many, workload: builtin }
    why: the built-in model scans its layers
