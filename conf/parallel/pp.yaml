# Pipeline parallel: consecutive layers form stages, fed with microbatches.
fill: pp
