"""The reference deployment for JAX on NVIDIA GPUs.

These four names are public. Each loads at its first use, since the launcher must not import JAX.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrig.config.schema import Config
    from jaxrig.config.sizing import Sizing
    from jaxrig.llama.trainer import Transformer
    from jaxrig.train.protocol import Workload

__all__ = ["Config", "Sizing", "Transformer", "Workload"]
_MODULES = {
    "Config": "jaxrig.config.schema",
    "Sizing": "jaxrig.config.sizing",
    "Transformer": "jaxrig.llama.trainer",
    "Workload": "jaxrig.train.protocol",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxrig' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_MODULES[name]}:{name}")
