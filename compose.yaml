# docker compose up        trains on all GPUs
# docker compose up cpu    trains on CPU ranks, anywhere
# Overrides go in JAXRIG_ARGS, or after `docker compose run --rm jax`.

x-build-args: &build-args
  BASE_IMAGE: ${BASE_IMAGE:-nvidia/cuda:12.9.1-base-ubuntu24.04}
  CUDA: ${CUDA:-12}

x-environment: &environment
  # Passed in only where the host sets them. An empty CUDA_VISIBLE_DEVICES would hide every GPU.
  JAXRIG_ARGS:
  CUDA_VISIBLE_DEVICES:
  XLA_CLIENT_MEM_FRACTION:
  XLA_PYTHON_CLIENT_MEM_FRACTION:
  NCCL_SOCKET_IFNAME:
  NCCL_IB_HCA:
  NCCL_P2P_DISABLE:
  JAXRIG_RUN_AS:
  JAXRIG_GROUPS:
  # Hubs, experiment trackers and object stores.
  HF_TOKEN:
  HUGGING_FACE_HUB_TOKEN:
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  HF_HUB_DISABLE_XET:
  HF_HUB_DOWNLOAD_TIMEOUT:
  HF_HUB_ETAG_TIMEOUT:
  WANDB_API_KEY:
  WANDB_BASE_URL:
  WANDB_ENTITY:
  WANDB_PROJECT:
  WANDB_MODE:
  COMET_API_KEY:
  NEPTUNE_API_TOKEN:
  MLFLOW_TRACKING_URI:
  MLFLOW_TRACKING_TOKEN:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  # Passing an unset variable would erase the image's value, so these two repeat it.
  XLA_FLAGS: ${XLA_FLAGS:---xla_gpu_enable_latency_hiding_scheduler=true}
  NCCL_DEBUG: ${NCCL_DEBUG:-WARN}
  # Results must go to a mount: the container's own files are lost with it.
  JAXRIG_NEEDS_MOUNTS: 1

x-service: &service
  user: ${JAXRIG_USER:-0:0} # the entrypoint changes from root to the owner of this folder
  init: true
  shm_size: 8gb # Docker's 64 MB kills NCCL
  stop_grace_period: 2m # time to save a checkpoint; above launch.stop_seconds
  volumes:
    - ./outputs:/workspace/outputs
    - ./.cache:/workspace/.cache
    - ./presets:/workspace/presets
    - ${JAXRIG_DATA:-./data}:/workspace/data:ro
    - ./scripts:/workspace/scripts:ro
    - ./examples:/workspace/examples:ro

services:
  jax:
    <<: *service
    image: ${JAXRIG_IMAGE:-jaxrig}:cuda${CUDA:-12}
    build:
      context: .
      args: *build-args
    pull_policy: build
    environment:
      <<: *environment
      JAXRIG_PLATFORM: gpu
      JAXRIG_COMMAND: ${JAXRIG_COMMAND:-docker compose run --rm jax}
    ulimits:
      memlock: -1 # NCCL pins host memory
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *service
    profiles: [cpu]
    image: ${JAXRIG_IMAGE:-jaxrig}:cpu
    build:
      context: .
      args:
        <<: *build-args
        CUDA_WHEELS: "no"
    pull_policy: build
    environment:
      <<: *environment
      JAXRIG_PLATFORM: cpu
      JAXRIG_COMMAND: ${JAXRIG_COMMAND:-docker compose run --rm cpu}
      NVIDIA_VISIBLE_DEVICES: void
