"""The import path of the built-in model, as configs and checkpoints store it."""
