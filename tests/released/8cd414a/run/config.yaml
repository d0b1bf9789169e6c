gpu:
  name: cpu
  precision: fp32
  flash_attention: false
  tuning_seq_len: 256
  flags: {}
  env: {}
xla:
  options:
    auto:
      flags: {}
      env: {}
      rules:
        headroom:
          when:
            tight: true
          why: the step is near the memory limit
          flags:
            xla_gpu_memory_limit_slop_factor: 110
          env:
            XLA_CLIENT_MEM_FRACTION: 0.9
        no_recomputing:
          when:
            tight: true
            fits: true
            unrolled: false
          why: model.keep has made the step fit
          flags:
            xla_disable_hlo_passes: rematerialization
          env: {}
        pipelined:
          when:
            platform: gpu
            devices: many
            workload: builtin
            unrolled: false
          why: the layers are scanned
          flags:
            xla_gpu_enable_latency_hiding_scheduler: true
            xla_gpu_all_gather_combine_threshold_bytes: layer_all_gather_bytes
            xla_gpu_reduce_scatter_combine_threshold_bytes: layer_reduce_scatter_bytes
            xla_gpu_all_reduce_combine_threshold_bytes: layer_all_reduce_bytes
            xla_gpu_enable_all_gather_combine_by_dim: false
            xla_gpu_enable_reduce_scatter_combine_by_dim: false
            xla_gpu_pipeline_all_gather: 'on'
            xla_gpu_pipeline_reduce_scatter: 'on'
            xla_gpu_pipeline_all_reduce: 'on'
          env: {}
        scanned:
          when:
            platform: gpu
            workload: builtin
            unrolled: false
          why: the layers are scanned
          flags:
            xla_gpu_enable_dynamic_slice_fusion: false
          env: {}
        before_hopper:
          when:
            generation:
            - volta
            - turing
            - ampere
            - ada
            devices: many
            unrolled: true
          why: the scheduler has no latency model for this GPU
          flags:
            xla_gpu_all_gather_combine_threshold_bytes: layer_all_gather_bytes
            xla_gpu_reduce_scatter_combine_threshold_bytes: layer_reduce_scatter_bytes
            xla_gpu_all_reduce_combine_threshold_bytes: layer_all_reduce_bytes
            xla_gpu_enable_all_gather_combine_by_dim: false
            xla_gpu_enable_reduce_scatter_combine_by_dim: false
          env: {}
        across_hosts:
          when:
            platform: gpu
            hosts: many
            unrolled: true
          why: each collective crosses the network
          flags:
            xla_gpu_all_gather_combine_threshold_bytes: layer_all_gather_bytes
            xla_gpu_reduce_scatter_combine_threshold_bytes: layer_reduce_scatter_bytes
            xla_gpu_all_reduce_combine_threshold_bytes: layer_all_reduce_bytes
            xla_gpu_enable_all_gather_combine_by_dim: false
            xla_gpu_enable_reduce_scatter_combine_by_dim: false
          env: {}
        two_at_a_time:
          when:
            platform: gpu
            devices: many
            workload: builtin
            unrolled: false
          why: the layers are scanned
          flags:
            xla_gpu_enable_while_loop_double_buffering: true
          env: {}
      gpu_tuning: true
      unroll: true
      overrides: {}
      format: 1
      tuned: {}
  flags: {}
  layer_parameters: null
nccl:
  options:
    auto:
      flags: {}
      env: {}
      rules:
        base:
          when:
            platform: gpu
            hosts: one
            nvlink: false
          why: one host, not known to be joined by NVLink
          flags: {}
          env:
            NCCL_DEBUG: WARN
            NCCL_LL_BUFFSIZE: -2
            NCCL_LL128_BUFFSIZE: -2
        single_host:
          when:
            platform: gpu
            hosts: one
            nvlink: true
          why: one host joined by NVLink
          flags: {}
          env:
            NCCL_DEBUG: WARN
            NCCL_LL_BUFFSIZE: -2
            NCCL_LL128_BUFFSIZE: -2
            NCCL_PROTO: SIMPLE,LL,LL128
        multi_host:
          when:
            platform: gpu
            hosts: many
          why: several hosts
          flags: {}
          env:
            NCCL_DEBUG: WARN
      gpu_tuning: true
      unroll: false
      overrides: {}
      format: 1
      tuned: {}
precision:
  name: fp32
  reduce: fp32
  matmul: null
  flags: {}
model:
  vocab: 320
  width: 32
  layers: 2
  heads: 4
  kv_heads: 2
  mlp_width: 48
  rope_theta: 10000.0
  head_dim: 16
  tied: true
  norm_epsilon: 1.0e-06
  rope_scaling: null
  qkv_bias: false
  qk_norm: true
  window: null
  remat: matmuls
  attention: xla
  unroll: 1
  keep: null
  gather_once: null
  cpu_kernels: true
  loss_chunks: null
  reduce_once: null
  name: base
  pretrained: base
parallel:
  fill: auto
  dp: 1
  fsdp: 1
  tp: 1
  pp: 1
  microbatches: 1
  cp: 1
workload:
  _target_: jaxrig.workload.transformer.Transformer
launch:
  mode: per_gpu
  processes: 1
  nodes: null
  node_rank: null
  coordinator: null
  scheduler: auto
  restarts: 0
  join_seconds: 300.0
  stall_seconds: 1800.0
  exit_seconds: 120.0
  stop_seconds: 100.0
  host_seconds: 30.0
  bind_cpus: true
  compile_cache: true
  output: all
train:
  steps: 3
  batch_per_device: 1
  seq_len: 64
  seed: 0
  learning_rate: 0.05
  warmup_steps: 10
  decay_steps: null
  weight_decay: 0.0
  clip_norm: 1.0
  eval_every: null
  eval_sequences: 64
  accumulate: 1
  global_batch: null
  epochs: null
data:
  path: chats.jsonl
  synthetic: false
  dtype: auto
  tokenizer: null
  field: null
  validation: null
  held_out: null
  order: null
  loss: null
  chat_template: null
  isolate: null
  conversations: true
checkpoint:
  dir: lora
  every: 100
  keep: 3
  timeout_seconds: 1200
target:
  gpu: null
  count: null
  per_host: 8
  function: null
  ceilings: null
  host_gib: null
bench:
  trials: 6
  steps: 10
  warmup: 3
  timeout_seconds: 600.0
  confidence: 0.95
  min_effect: 0.005
  step_pattern: null
  loss_pattern: null
  ceilings: false
  seconds: null
  compiles: 2
tune:
  name: tuned
  seconds: 1800.0
  remat: false
  layout: false
env: {}
run_dir: out
profile: false
export:
  dir: null
  dtype: fp32
  adapter: false
rewrite:
  bf16: false
  flash: false
  data_parallel: false
  min_flops: 100000000.0
  exclude: []
lora:
  rank: 1
  alpha: null
  targets:
  - q_proj
  base: null
