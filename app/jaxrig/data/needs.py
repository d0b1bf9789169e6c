"""Libraries that a plain run does without."""

import importlib
from typing import Any

from jaxrig.util.errors import UsageError


def library(module: str, purpose: str) -> Any:
    """Import a library at the moment it is needed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(
            f"{purpose} needs the {package} package: {error}",
            remedy=f"pip install {package}; in the container, make build",
        ) from None
