# Several hosts: NCCL picks protocols and buffer sizes for the network that it finds.
# Name the interface with ++env.NCCL_SOCKET_IFNAME=... if it picks the wrong one.
env:
  NCCL_DEBUG: WARN
