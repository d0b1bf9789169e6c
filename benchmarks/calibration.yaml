# Step times that others measured with MaxText and published, each with the overrides that come
# nearest to its set-up. `thresholds_mib` are its combine thresholds for all-reduce, all-gather and
# reduce-scatter. The estimate's constants were set on the runs with `set_on: true`, and on no other.
# The GPU is an H100 unless `gpu` names another.
common: [xla=maxtext, train.batch_per_device=2,
         ++xla.flags.xla_gpu_enable_dynamic_slice_fusion=false]
sources:
  toolbox: NVIDIA/JAX-Toolbox, docs/frameworks/maxtext/README.md, May 2024
  dgxc-25.01: NVIDIA/dgxc-benchmarking v25.01.1, maxtext/README_70b.md
  dgxc-25.04: NVIDIA/dgxc-benchmarking v25.04.02, maxtext/README_70b.md
  blog: NVIDIA's blog, 2026-06-08, with Transformer Engine; derived, at second hand, flags unknown
models:
  Llama3-8B: [model=llama3_8b, model.unroll=32, train.seq_len=8192, model.remat=matmuls, train.batch_per_device=4]
  Llama2-7B: [model=llama2_7b, model.unroll=32, train.seq_len=4096, "model.keep=[qkv,attention,out,mlp]"]
  Llama2-70B: [model=llama3_70b, model.vocab=32000, model.unroll=1, train.seq_len=4096, "model.keep=[qkv,out]"]
  Llama3-70B: [model=llama3_70b, model.unroll=1, train.seq_len=8192, "model.keep=[qkv]"]
runs:
  - { model: Llama2-7B, gpus: 8, precision: bf16, seconds: 0.721, thresholds_mib: [1024, 1024, 128], source: toolbox, set_on: true }
  - { model: Llama2-70B, gpus: 64, precision: bf16, seconds: 6.999, thresholds_mib: [2048, 2048, 32], source: dgxc-25.01, set_on: true }
  - { model: Llama2-70B, gpus: 64, precision: fp8, seconds: 4.324, thresholds_mib: [1024, 512, 8], source: dgxc-25.01, set_on: true }
  - { model: Llama2-70B, gpus: 256, precision: fp8, seconds: 4.959, thresholds_mib: [1024, 512, 8], source: dgxc-25.01, set_on: true }
  - { model: Llama3-70B, gpus: 1024, dp: 8, precision: bf16, seconds: 15.603, thresholds_mib: [2048, 2048, 16], source: dgxc-25.04, set_on: true }
  - { model: Llama2-70B, gpus: 256, precision: bf16, seconds: 7.153, thresholds_mib: [2048, 2048, 32], source: dgxc-25.01 }
  - { model: Llama3-70B, gpus: 128, precision: fp8, seconds: 9.074, thresholds_mib: [2048, 2048, 64], source: dgxc-25.04 }
  - { model: Llama3-8B, gpu: gb200, gpus: 4, precision: fp8, seconds: 1.127, source: blog }
