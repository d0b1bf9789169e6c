# Beside bf16: activations stay in bf16 on their way from one rounded matmul to the next.
activations: true
