"""The CUDA driver and JAX's CUDA build: do they suit each other, and the GPUs?"""

import ctypes
import re
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from jaxrig.hardware.checks import Finding
from jaxrig.hardware.inventory import OLDEST_DRIVER, Inventory
from jaxrig.util.errors import UsageError

NO_FABRIC_MANAGER = (
    "on a host with NVSwitch, start nvidia-fabricmanager, in the driver's own version"
)
NO_FORWARD_COMPATIBILITY = (
    "a forward-compatibility driver hides the host's, and this GPU cannot use it: remove "
    "cuda-compat (/usr/local/cuda/compat), or update the host's driver"
)
_STUB = "take the CUDA toolkit's stubs folder off LD_LIBRARY_PATH"
_MISMATCH = "libcuda is not of the loaded driver's version: reboot, or remove cuda-compat"
_NO_DEVICE = "check nvidia-smi, and any CUDA_VISIBLE_DEVICES that the script sets"
_UNKNOWN = "load nvidia_uvm (nvidia-modprobe -u), and give a container /dev/nvidia-uvm"
_NO_LIBRARY = "install the driver's libcuda; a container needs NVIDIA_DRIVER_CAPABILITIES=compute"
# cuBLAS 12.8 to 13.1 frees tensor memory twice, which only these GPUs have. JAX's plugin knows,
# but says so only in a rank's log.
_TENSOR_MEMORY_MAJORS = (10, 11)
_FIXED_CUBLAS = (13, 2)
# By their numbers in cuda.h.
_ERRORS = {
    34: ("libcuda is a stub", _STUB),
    100: ("no device", _NO_DEVICE),
    802: ("system not yet initialized", NO_FABRIC_MANAGER),
    803: ("driver mismatch", _MISMATCH),
    804: ("forward compatibility is not supported", NO_FORWARD_COMPATIBILITY),
    999: ("unknown error", _UNKNOWN),
}


@dataclass(frozen=True)
class Fault:
    cause: str
    remedy: str


def fault() -> Fault | None:
    """Why the driver does not start. JAX gets an error code, and reports none.

    Call this in a rank: a process that has asked holds on to the driver, and must launch no others.
    """
    try:
        code = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError as error:
        return Fault(f"the CUDA driver does not load: {error}", _NO_LIBRARY)
    if code == 0:
        return None
    meaning, remedy = _ERRORS.get(code, ("see cuda.h", "check nvidia-smi and dmesg"))
    return Fault(f"the CUDA driver does not start: error {code} ({meaning})", remedy)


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


def _has_tensor_memory(inventory: Inventory) -> bool:
    return bool(inventory.gpus) and inventory.gpus[0].capability[0] in _TENSOR_MEMORY_MAJORS


def check_build(inventory: Inventory, build: int) -> None:
    major = (inventory.driver or "").split(".")[0]
    old_driver = major.isdigit() and int(major) < OLDEST_DRIVER[build]
    old_gpu = build == 13 and inventory.gpus[0].capability < (7, 5)
    if old_driver and _has_tensor_memory(inventory):  # there, CUDA 12 is no way out
        raise UsageError(
            f"{inventory.gpus[0].name} needs JAX's CUDA 13 build, and that needs driver "
            f"{OLDEST_DRIVER[13]}; this host has driver {inventory.driver}",
            remedy="install a newer driver",
        )
    if old_driver or old_gpu:
        raise UsageError(
            f"JAX's CUDA {build} build needs driver {OLDEST_DRIVER[build]} and a Turing or newer "
            f"GPU; this host has driver {inventory.driver} and {inventory.gpus[0].name}",
            remedy="use the CUDA 12 build (jax[cuda12], or CUDA=12 for make and Compose)"
            + ("" if old_gpu else ", or install a newer driver"),
        )


def _cuda13_has_old_cublas() -> bool:
    """A cuBLAS that pip did not install has no version to read, and is trusted."""
    for installed in metadata.distributions(name="nvidia-cublas"):
        return tuple(map(int, re.findall(r"\d+", installed.version)[:2])) < _FIXED_CUBLAS
    return False


def faulty_cublas(inventory: Inventory) -> Finding | None:
    if not _has_tensor_memory(inventory):
        return None
    if find_spec("jax_cuda12_plugin"):  # JAX loads it even where the other build is installed too
        build = 12
        remedy = (
            f"use CUDA 13, which needs driver {OLDEST_DRIVER[13]} or newer (this host has "
            f"{inventory.driver}): pip install '.[cuda13]' in a new environment, "
            "`make run CUDA=13`, or `CUDA=13 docker compose up`"
        )
    elif installed_build() == 13 and _cuda13_has_old_cublas():
        build, remedy = 13, "pip install 'nvidia-cublas>=13.2'"
    else:
        return None
    text = (
        f"on {inventory.gpus[0].name}, the cuBLAS of this CUDA {build} build can silently corrupt "
        "data when it runs beside a second stream"
    )
    return Finding("problem", "cuBLAS", text, remedy)
