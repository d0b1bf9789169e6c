"""What is installed, found without importing it."""

import platform
import re
import traceback
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from jaxrig.util.errors import UsageError

VERSION = "0.4.0"
UPGRADE = f"upgrade jaxrig (this is {VERSION})"  # the remedy for a file of a newer format
TESTED_JAX = ("0.10.2", "0.11.2", "0.12.1")
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# By module, the packages that import names of JAX, and so break when it changes.
_BUILT_ON_JAX = {"flax": "flax", "optax": "optax", "orbax": "orbax-checkpoint"}
_CUDA_PACKAGES = ("jax-cuda{}-plugin", "nvidia-nccl-cu{}", "nvidia-cudnn-cu{}")


@cache
def jaxlib_dir() -> Path:
    spec = find_spec("jaxlib")
    if spec is None or spec.origin is None:
        raise UsageError("jaxlib is not installed", remedy="pip install jax")
    return Path(spec.origin).parent


@cache
def jaxlib_version() -> str:
    text = (jaxlib_dir() / "version.py").read_text()
    found = re.search(r"""^_version = ["'](.+?)["']""", text, re.MULTILINE)
    return found[1] if found else "unknown"


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "jaxrig": VERSION}
    for name in (
        *_PACKAGES,
        *(name.format(major) for name in _CUDA_PACKAGES for major in (12, 13)),
    ):
        if distribution := next(iter(metadata.distributions(name=name)), None):
            found[name] = distribution.version
    return found


def untested_jax() -> str | None:
    """A warning, if jaxrig's tests have not run on the installed JAX."""
    if jaxlib_version() in TESTED_JAX:
        return None
    return (
        f"jaxrig is tested on jax {', '.join(TESTED_JAX)}, and this is {jaxlib_version()}; "
        "if a rank fails in JAX's start-up, install one of those"
    )


def _failed_import(error: BaseException) -> str | None:
    """The innermost package of _BUILT_ON_JAX that was missing, or was being imported."""
    modules = [
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    if isinstance(error, ModuleNotFoundError) and error.name in _BUILT_ON_JAX:
        modules.append(error.name)
    for module in reversed(modules):
        if package := _BUILT_ON_JAX.get(module.partition(".")[0]):
            return package
    return None


def broken_dependency(error: BaseException) -> UsageError | None:
    """What to tell the user, if `error` is that Flax, Optax or Orbax does not import."""
    package = _failed_import(error)
    if package is None:
        return None
    if package not in versions():
        return UsageError(f"{package} is not installed", remedy=f"pip install {package}")
    return UsageError(
        f"{package} {versions()[package]} does not import on jax {jaxlib_version()}: "
        f"{type(error).__name__}: {error}",
        remedy="install versions that belong together: pip install --upgrade "
        f"'jax>={TESTED_JAX[0]},<={TESTED_JAX[-1]}' {package} (on a GPU host, as jax[cuda12] or "
        "jax[cuda13])",
    )
