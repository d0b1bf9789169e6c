# NCCL's own defaults: no variable is set.
env: {}
