"""Compare settings by running them."""
