# Data parallel: every device holds all weights, and gradients are all-reduced.
fill: dp
