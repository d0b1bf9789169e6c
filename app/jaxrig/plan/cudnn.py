"""Which calls of cuDNN's attention the target takes, and having JAX check them against it.

What cuDNN takes (heads wider than 128, packed rows) depends on the compute capability. JAX asks its
default backend for that, which under `plan` is the CPU, and so refuses all that needs Hopper. The
two functions that ask are private; tests/plan/test_cudnn.py fails if they move.
"""

import traceback

from jaxrig.hardware.catalog import GpuModel
from jaxrig.hardware.inventory import abilities, generation

_JAX_FILE = "fused_attention_stablehlo.py"
_HOPPER = (9, 0)
_WIDEST_HEAD, _WIDEST_HEAD_FROM_HOPPER, _HEAD_MULTIPLE = 128, 256, 8


def has_attention(gpu: GpuModel) -> bool:
    return abilities(generation(gpu.capability) or "cpu").cudnn_attention


def takes_heads(gpu: GpuModel, width: int) -> bool:
    widest = _WIDEST_HEAD_FROM_HOPPER if gpu.capability >= _HOPPER else _WIDEST_HEAD
    return width <= widest and width % _HEAD_MULTIPLE == 0


def check_against(gpu: GpuModel) -> None:
    from jax._src.cudnn import fused_attention_stablehlo as attention

    def version(capability: str) -> tuple[int, ...]:
        return tuple(map(int, capability.split(".")))

    attention.check_compute_capability = lambda capability: gpu.capability >= version(capability)
    attention.is_cuda_compute_capability_equal = lambda capability: (
        gpu.capability == version(capability)
    )


def refused(error: BaseException) -> bool:
    """Whether those checks raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, NotImplementedError) and frames[-1].filename.endswith(_JAX_FILE)
