"""The built-in model, under the import path that configs and checkpoints store."""

from jaxrig.llama.trainer import Transformer

__all__ = ["Transformer"]
