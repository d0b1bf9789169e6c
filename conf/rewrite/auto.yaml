# All of fast and remat, and fsdp unless the script is written for ranks or shards itself. It never
# donates.
bf16: true
flash: true
activations: true
select: true
remat: true
auto: true
