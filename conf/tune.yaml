# What `jaxrig tune` tries against the default when it is given no sweep, most promising first.
# `{xla}` stands for the options that the default uses.
needs:
  gpu: { when: { platform: gpu }, else: "GPU settings do nothing on CPU" }
  many: { when: { devices: many }, else: "one device has nothing to communicate" }
  hosts: { when: { hosts: many }, else: null }
  builtin: { when: { workload: builtin }, else: null }
  remat: { when: { tune_remat: true }, else: tune.remat is off }
  layout: { when: { tune_layout: true }, else: tune.layout is off }
arms:
  - { set: xla=toolbox, needs: [gpu] }
  - { set: xla=maxtext, needs: [gpu] }
  - { set: xla=o1, needs: [gpu] }
  - { set: xla=none, needs: [] }
  - { set: xla=pipelined, needs: [gpu, many] }
  - { set: xla=combined, needs: [gpu, many] }
  - { set: "xla=[{xla},cublas]", needs: [gpu] }
  - { set: "xla=[{xla},pgle]", needs: [gpu, many] }
  - { set: ++xla.flags.xla_gpu_enable_while_loop_double_buffering=true, needs: [gpu] }
  - { set: ++xla.flags.xla_gpu_enable_command_buffer=, needs: [gpu] }
  - { set: ++xla.flags.xla_gpu_all_gather_combine_threshold_bytes=134217728, needs: [gpu, many] }
  - { set: ++xla.flags.xla_gpu_all_gather_combine_threshold_bytes=1073741824, needs: [gpu, many] }
  - { set: ++xla.flags.xla_gpu_reduce_scatter_combine_threshold_bytes=8388608, needs: [gpu, many] }
  - { set: ++xla.flags.xla_gpu_all_reduce_combine_threshold_bytes=1073741824, needs: [gpu, many] }
  - { set: ++env.CUDA_DEVICE_MAX_CONNECTIONS=1, needs: [gpu, many] }
  - { set: launch.mode=per_node, needs: [many] }
  - { set: model.remat=none, needs: [builtin, remat] }
  - { set: model.remat=matmuls, needs: [builtin, remat] }
  - { set: model.remat=attention, needs: [builtin, remat] }
  - { set: model.unroll=1, needs: [builtin, remat] }
  - { set: model.unroll=2, needs: [builtin, remat] }
  - { set: parallel=dp, needs: [builtin, many, layout] }
  - { set: parallel=fsdp, needs: [builtin, many, layout] }
  - { set: parallel=hsdp, needs: [builtin, hosts, layout] }
  - { set: parallel.tp=2, needs: [builtin, many, layout] }
