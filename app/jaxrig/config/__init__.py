"""The typed schema, and Hydra composition."""
