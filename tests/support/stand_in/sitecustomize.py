"""Runs first in every Python on the stand-in driver."""

import ctypes
import os
from pathlib import Path

# The plugin's RPATH leads to NVIDIA's wheels, unless a library of that name is loaded already.
for library in Path(__file__).parent.glob("lib*.so.*"):
    ctypes.CDLL(library)

# JAX looks for a device node before it starts its CUDA client.
_exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidia0" or _exists(path)

# Timing kernels that do nothing takes minutes. Set here, it leaves jaxrig's settings as they are.
if "JAXRIG_RANK" in os.environ and "FAKE_AUTOTUNE" not in os.environ:
    os.environ["XLA_FLAGS"] += " --xla_gpu_autotune_level=0"
