"""What GPUs this host has, and what is known of each model."""
