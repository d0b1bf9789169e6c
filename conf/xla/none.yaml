# XLA's own defaults, without the gpu group's tuning: the control of every comparison.
gpu_tuning: false
