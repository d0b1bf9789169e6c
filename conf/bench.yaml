# What `jaxrig bench` compares with xla=none when it is given no arms. An arm runs where all of
# its needs hold; otherwise it is listed with the `else` of the first that does not.
needs:
  gpu: { when: { platform: gpu }, else: "GPU settings do nothing on CPU" }
  many: { when: { devices: many }, else: "one device has nothing to communicate" }
  workload: { when: { workload: [builtin, custom] }, else: "a script chooses its own precision" }
  bf16_units:
    when: { generation: [cpu, ampere, ada, hopper, blackwell, future] }
    else: this GPU has no bf16
  on_fp32: { when: { precision: fp32 }, else: null }
  on_bf16: { when: { precision: bf16 }, else: null }
  builtin: { when: { workload: builtin }, else: null }
  not_fp8: { when: { matmul: bf16 }, else: null }
  fp8_units: { when: { generation: [ada, hopper, blackwell, future] }, else: this GPU has no FP8 }
  large: { when: { large_matmuls: true }, else: "the matmuls are too small for FP8 to pay" }
  script: { when: { workload: script }, else: null }
  pipeline: { when: { pp: true }, else: "the layout has no pipeline stages" }
arms:
  - { set: rewrite=fast, needs: [script, bf16_units] }
  - { set: xla=auto, needs: [gpu] }
  - { set: xla=triton, needs: [gpu] }
  - { set: xla=cublas, needs: [gpu] }
  - { set: xla=overlap, needs: [gpu, many] }
  - { set: xla=combined, needs: [gpu, many] }
  - { set: xla=pipelined, needs: [gpu, many] }
  - { set: xla=pipeline_parallel, needs: [gpu, many, pipeline] }
  - { set: xla=o1, needs: [gpu] }
  - { set: xla=pgle, needs: [gpu, many] }
  - { set: xla=toolbox, needs: [gpu] }
  - { set: xla=maxtext, needs: [gpu] }
  - { set: nccl=none, needs: [gpu, many] }
  - { set: precision=bf16, needs: [on_fp32, workload, bf16_units] }
  - { set: precision=fp32, needs: [on_bf16, workload] }
  - { set: precision=fp8, needs: [builtin, not_fp8, gpu, fp8_units, large] }
  - { set: launch.mode=per_node, needs: [many] }
