"""What the ranks compute: the Workload protocol, the transformer and the loop."""
