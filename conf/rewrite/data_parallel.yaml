# A script that was written for one device runs as one process, with its batch split over the
# host's GPUs.
data_parallel: true
