# fsdp inside each host and dp across hosts: only gradient shards cross the network.
fill: hsdp
