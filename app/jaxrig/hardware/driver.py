"""Ask the CUDA driver why it does not start. JAX gets an error code, and reports none.

Call this in a rank: a process that has asked holds on to the driver, and so must not launch others.
"""

import ctypes
from dataclasses import dataclass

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
    try:
        code = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError as error:
        return Fault(f"the CUDA driver does not load: {error}", _NO_LIBRARY)
    if code == 0:
        return None
    meaning, remedy = _ERRORS.get(code, ("see cuda.h", "check nvidia-smi and dmesg"))
    return Fault(f"the CUDA driver does not start: error {code} ({meaning})", remedy)
