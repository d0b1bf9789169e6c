"""What the ranks compute: the Workload protocol, the loop and checkpoints."""
