# MaxText's published recipe for one H100 host, as a rival to beat: pipelining with smaller fixed
# thresholds, two layers per loop iteration, and cuBLAS. Costs memory and compile time.
defaults:
  - pipelined
  - _self_
gpu_tuning: false
flags:
  xla_gpu_all_reduce_combine_threshold_bytes: 134217728
  xla_gpu_all_gather_combine_threshold_bytes: 134217728
  xla_gpu_reduce_scatter_combine_threshold_bytes: 67108864
  xla_gpu_enable_while_loop_double_buffering: true
  xla_gpu_enable_command_buffer: ""
  xla_disable_hlo_passes: rematerialization
  xla_gpu_enable_triton_gemm: false
