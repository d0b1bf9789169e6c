# Every key and its default. Override any of them on the command line: train.steps=500
defaults:
  - _self_
  - gpu: auto # by NVML; or cpu, or a file of gpu/
  - xla: auto
  - nccl: auto
  - precision: auto
  - model: auto
  - parallel: auto
  - workload: transformer
  - rewrite: none

run_dir: null # default: a new folder under outputs/
profile: false # write a JAX trace of a few steady steps to run_dir/profile
env: {} # single variables for the ranks: ++env.NAME=value

gpu: # what gpu= sets for a generation
  tuning_seq_len: 1024 # train.seq_len for a pretrained model
  flags: {} # the XLA flags that suit it
  env: {} # the variables that suit it

xla:
  flags: {} # single flags: ++xla.flags.xla_gpu_name=value
  layer_parameters: null # sizes the combine thresholds; default: from the model
  options: {} # filled by xla=

nccl:
  options: {} # filled by nccl=

model:
  pretrained: null # a Hugging Face id or folder: its architecture, weights and tokenizer
  rope_theta: 10000.0 # the base of RoPE's wavelengths
  rope_scaling: null # Llama 3.1's: factor, low_freq_factor, high_freq_factor, original_max_position_embeddings
  head_dim: null # the width of a head; default: width / heads
  tied: false # the head uses the embedding's matrix
  norm_epsilon: 1.0e-5 # of every RMSNorm
  qkv_bias: false # queries, keys and values have a bias, as in Qwen2
  qk_norm: false # each head's queries and keys are normalized, as in Qwen3
  window: null # a token attends to this many, itself included; default: to all before it
  # What a layer keeps for the backward pass: none (recompute nothing), matmuls (keep matmul and
  # attention outputs), attention (keep only that), full (recompute all). auto: the most that fits.
  remat: auto
  keep: null # the same, finer: a list of qkv, attention, out and mlp. Leave remat at auto.
  gather_once: null # with train.accumulate, gather the weights once a step; default: where it fits
  reduce_once: null # and reduce their gradients once; default: where that fits and is faster
  loss_chunks: null # the head and the loss take this many parts of a sequence in turn; default: if needed
  cpu_kernels: true # false: CPU ranks run the GPU's matmul and (unfused) attention code
  attention: auto # cudnn (flash) where the GPU and dtype allow it, else xla (unfused)
  unroll: null # layers per iteration of the layer loop; default: 1, or all (see xla/unrolled.yaml)

parallel: # devices per mesh axis; the axis that parallel= names takes what is left
  dp: null # data parallel: each holds the whole model
  fsdp: null # fully sharded: each holds a part of the weights and of the optimizer's state
  tp: null # tensor parallel: each computes a part of the heads and of the MLP
  pp: null # pipeline parallel: each holds consecutive layers
  cp: null # context parallel: these share each sequence, and the weights as fsdp does; default: if needed
  microbatches: null # for pp; default: up to 4 per stage

rewrite: # of a script or of your own workload
  bf16: false # set by rewrite=
  flash: false # set by rewrite=
  activations: false # set by rewrite=
  select: false # set by rewrite=
  fp8: false # set by rewrite=
  data_parallel: false # set by rewrite=
  fsdp: false # set by rewrite=
  remat: false # set by rewrite=
  auto: false # set by rewrite=: fsdp, where the script is one process
  donate: false # give up a script's old state at each step; `best = params` then reads a deleted array
  min_bytes: 1048576 # under fsdp, an array that is smaller in fp32 is not split
  peak_gib: null # the memory of a device that remat must fit; default: all that JAX takes of a GPU
  min_flops: 1.0e+8 # a smaller matmul or attention is left as it is; 0 takes all
  tolerance: 0.05 # a matmul stays in fp32 if rounding it moves a later value by more; null: measure nothing
  fp8_tolerance: 0.25 # the same for FP8: past it, a matmul is in bf16
  fp8_width: 2048 # a matmul that is narrower in any direction gains nothing by FP8, and is left
  exclude: [] # patterns of scopes, functions, files or file:line to leave alone

launch:
  mode: auto # per_gpu, or per_node (one process a host); auto: per_gpu unless a script shows no sign of ranks
  processes: null # devices to use on this host; default: all GPUs; on CPU 2, or 1 for a script as under python
  nodes: null # hosts; this and the next two are read from the scheduler where unset
  node_rank: null # this host's number, from 0
  coordinator: null # host:port of node 0
  scheduler: auto # none: ignore the variables of Slurm, MPI and other launchers
  restarts: 0 # how often a failed job is started again
  join_seconds: 300 # how long to wait for a host or a rank to join
  stall_seconds: 1800 # end the job when a rank makes no progress for this long; 0: never
  exit_seconds: 120 # the same limit, once another rank has finished; 0: never
  stop_seconds: 100 # from SIGTERM or Ctrl-C to SIGKILL
  host_seconds: 30 # a host that is silent for this long is lost
  bind_cpus: true # keep each rank on the CPUs near its GPU
  compile_cache: true # where it is safe
  output: all # first: show only rank 0's output; every rank's is in its log

train:
  steps: 200 # the last step; a resumed run goes on to it
  epochs: null # passes over the data, or a fraction, in place of steps; default for a fine-tuning: 1
  batch_per_device: 2 # sequences; the global batch is this x devices x accumulate
  seq_len: 4096 # tokens per sequence; for conversations, by default enough for the longest
  seed: 0 # of the first weights and of the data's order
  learning_rate: 3.0e-4 # AdamW's, after the warm-up
  warmup_steps: 20 # over which the learning rate rises from 0
  decay_steps: null # after the warm-up, a cosine falls to a tenth at this step; default: constant
  weight_decay: 0.1 # of the matrices
  clip_norm: 1.0 # 0: no clipping
  accumulate: 1 # microbatches per step
  global_batch: null # sequences per step; it sets accumulate
  eval_every: null # steps between validation losses; 0: never; default: 100, where there is such data
  eval_sequences: 64 # at most this many sequences or conversations are scored

data:
  path: null # a file, folder, glob or Hugging Face data set of documents, conversations or tokens; default: the checkpoint's, else Python's library source
  synthetic: false # random tokens
  dtype: auto # of the tokens in .bin files that have no header or index
  tokenizer: null # a hub id, a folder or a tokenizer.json; default: the pretrained model's, else bytes
  field: null # the text field of JSON, CSV and Parquet documents; default: text, in any letter case
  columns: {} # the fields that are the messages, prompt, completion, reasoning, system, history, tools or weight, as in data.columns.prompt=[title,body]
  validation: null # like path
  held_out: null # the share of data.path kept for validation; default: 0.01 where one is needed
  order: null # of each epoch: shuffled or strided; default: that of the checkpoint, else shuffled
  split: null # content, or end: hold out the last conversations, and drop a last part of a row; default: the checkpoint's, else content
  most_left_out: 0.05 # refuse the data if a greater share of its conversations cannot be used
  date: null # the day that a chat template prints; default: the one on which the run began
  loss: null # the tokens that count: answers or all; default: answers for conversations
  chat_template: null # a Jinja file; default: the tokenizer's
  isolate: null # attention and positions stop at the ends of documents; default: for conversations
  conversations: false # found from data.path; set it to plan for conversations with no data at hand

lora:
  rank: null # turns LoRA on: only an adapter of this rank is trained, at a default rate of 2e-4
  alpha: null # the adapter counts alpha / rank times; default: twice the rank
  targets: null # of q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj; default: all
  tokens: null # ids whose rows in the embedding and the head are trained too; default: the data's untrained special tokens
  base: null # the frozen matrices: bf16, int8 or fp8; default: bf16, or fp8 under precision=fp8

checkpoint:
  dir: null # save here, and resume from here; default: a new folder in run_dir
  save: null # false: keep nothing; default: true, except for random weights on the default text or random tokens
  every: 100 # steps
  keep: 3 # the newest steps that stay
  timeout_seconds: 1200 # end the job when one save takes longer

export:
  dir: null # where `jaxrig export` writes the Hugging Face folder
  step: null # the checkpoint to export; default: the newest
  dtype: fp32 # or bf16, which is half the size but rounds small updates away
  adapter: false # of a LoRA run: write an adapter for PEFT, and not the merged model

generate:
  prompt: null # for `jaxrig generate`: a user's message, or with no chat template the text to go on from
  system: null # a system prompt before it
  tokens: 128 # the most that an answer may have
  temperature: 0 # 0 takes the likeliest token; a higher one samples, by train.seed
  samples: 3 # held-out prompts that are answered after a fine-tuning on conversations

target: # for plan and tune
  gpu: null # default: this host's GPU, else h100
  count: null # default: this host's count, else 8
  per_host: 8 # GPUs in each host
  function: null # the function of a script to compile; default: the first with a backward pass
  ceilings: null # a ceilings.json from bench, whose measured rates replace the data sheet's
  host_gib: null # a planned script is stopped at this much host memory; default: from what is free

bench:
  trials: 6 # fresh launches per arm
  seconds: null # a time budget: it cuts trials short, or gives spare ones to undecided arms
  compiles: 2 # per arm (3 or more on GPUs); its other trials reuse those programs where that is safe
  steps: 10 # timed steps per trial
  warmup: 3 # untimed steps after the one that compiles
  timeout_seconds: 600 # per trial
  confidence: 0.95 # over all arms together
  min_effect: 0.005 # a smaller difference is no_difference, however certain
  ceilings: false # measure matmul and collective ceilings instead of comparing arms
  # How a script prints its step time. null reads the usual lines. In a pattern, group 1 is the
  # number, and group 2, if any, its unit.
  step_pattern: null
  loss_pattern: null # the same for its loss

tune:
  name: tuned # the winner becomes presets/xla/<name>.yaml
  seconds: 1800 # the time budget
  remat: false # also try what a layer recomputes, and unrolling
  layout: false # also try other layouts
