"""XLA flags and environment variables: parse, merge, translate and check."""
