# Tensor parallel inside each host: heads, MLP width and the sequence between blocks are split.
fill: tp
