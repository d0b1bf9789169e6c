# NVIDIA JAX-Toolbox's published H100 recipe, as a rival to beat: pipelining with fixed thresholds
# and two layers per loop iteration. Costs memory and compile time.
defaults:
  - pipelined
  - _self_
gpu_tuning: false
flags:
  xla_gpu_all_reduce_combine_threshold_bytes: 1073741824
  xla_gpu_all_gather_combine_threshold_bytes: 1073741824
  xla_gpu_reduce_scatter_combine_threshold_bytes: 134217728
  xla_gpu_enable_while_loop_double_buffering: true
  xla_gpu_enable_command_buffer: ""
  xla_disable_hlo_passes: rematerialization
env:
  XLA_CLIENT_MEM_FRACTION: 0.9
rules:
  connections:
    when: { generation: [volta, turing, ampere, ada, hopper] }
    why: NVIDIA reports it as slower from Blackwell on
    env:
      CUDA_DEVICE_MAX_CONNECTIONS: 1
