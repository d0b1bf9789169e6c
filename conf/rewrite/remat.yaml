# A script's activations are recomputed in the backward pass, as few as will fit. Costs up to a
# third more matmuls, and up to two more compiles.
remat: true
