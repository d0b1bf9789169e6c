"""The installed CUDA build of JAX, against the driver and the GPUs."""

from importlib.util import find_spec

from jaxrig.errors import UsageError
from jaxrig.hardware.inventory import OLDEST_DRIVER, Inventory


def installed_build() -> int | None:
    """The CUDA major version of JAX's plugin."""
    return next((major for major in (13, 12) if find_spec(f"jax_cuda{major}_plugin")), None)


def require_build(purpose: str) -> int:
    if (build := installed_build()) is None:
        raise UsageError(
            f"JAX is installed without CUDA, which {purpose} needs",
            remedy="pip install 'jax[cuda12]' at your jax version",
        )
    return build


def check_build(inventory: Inventory, build: int) -> None:
    major = (inventory.driver or "").split(".")[0]
    old_driver = major.isdigit() and int(major) < OLDEST_DRIVER[build]
    old_gpu = build == 13 and inventory.gpus[0].capability < (7, 5)
    if old_driver or old_gpu:
        raise UsageError(
            f"JAX's CUDA {build} build needs driver {OLDEST_DRIVER[build]} and a Turing or newer "
            f"GPU; this host has driver {inventory.driver} and {inventory.gpus[0].name}",
            remedy="use the CUDA 12 build: jax[cuda12], or the image's default",
        )
