# A script that was written for one device runs as one process, with its batch, weights and
# optimizer state split over the host's GPUs. Costs a gather of each weight where it is used.
fsdp: true
