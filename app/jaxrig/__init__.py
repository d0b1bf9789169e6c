"""The reference deployment for JAX on NVIDIA GPUs."""
