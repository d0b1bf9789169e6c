"""The child process of `describe`: `python -m jaxrig.train.inspector RESULT < question`."""

import os
import pickle
import sys
import sysconfig
from pathlib import Path
from typing import Any

import jax

from jaxrig.config import layout
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Sizing
from jaxrig.train import protocol
from jaxrig.util import paths


def _of_class(config: Config) -> dict[str, Any]:
    """The Sizing that the class names, and the files on which that answer depends."""
    factory = protocol.find_factory(config)
    sizing: Any = getattr(factory, "sizing", None)
    named = isinstance(sizing, type) and issubclass(sizing, Sizing)
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
    files = [str(getattr(module, "__file__", "")) for module in list(sys.modules.values())]
    files = [name for name in files if not name.startswith(libraries) and "-packages" not in name]
    files.append(str(getattr(sys.modules.get(factory.__module__), "__file__", "")))
    return {
        "sizing": f"{sizing.__module__}:{sizing.__qualname__}" if named else None,
        "files": [name for name in files if os.path.isfile(name)],
    }


def _of_instance(config: Config) -> dict[str, Any]:
    jax.config.update("jax_num_cpu_devices", layout.of(config).devices)
    workload = protocol.build(config, protocol.make_mesh(config, jax.devices()))
    return {"layer_parameters": getattr(workload, "layer_parameters", None)}


def main() -> None:
    config, build = pickle.load(sys.stdin.buffer)
    paths.write_json(Path(sys.argv[1]), _of_instance(config) if build else _of_class(config))


if __name__ == "__main__":
    main()
