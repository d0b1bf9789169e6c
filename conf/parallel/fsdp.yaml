# Fully sharded: each layer is gathered when needed, and its gradient is reduce-scattered.
fill: fsdp
