"""Ask NVML what this host has. Only a missing driver is not an error."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pynvml

from jaxrig.hardware.inventory import OLDEST_DRIVER, Gpu, Inventory
from jaxrig.util.errors import UsageError

_MASK_BITS = 64
_REMEDIES = {
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: f"install driver {OLDEST_DRIVER[12]} or newer",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was upgraded while loaded: reboot",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load it (nvidia-smi must work)",
    pynvml.NVML_ERROR_NO_PERMISSION: "give this user access to /dev/nvidia*",
    pynvml.NVML_ERROR_GPU_IS_LOST: "a GPU has fallen off the bus: reboot",
    pynvml.NVML_ERROR_UNKNOWN: "a container that has lost its devices must be recreated",
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "install the driver's libnvidia-ml.so.1",
}


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where the query is not supported (memory on GB10, nearly anything under WSL), or
    where an old driver's library lacks the function."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return None


def _near_cpus(handle: Any) -> tuple[int, ...]:
    words = (os.cpu_count() or 1) // _MASK_BITS + 1
    masks = _optional(pynvml.nvmlDeviceGetCpuAffinity, handle, words) or ()
    return tuple(
        word * _MASK_BITS + bit
        for word, mask in enumerate(masks)
        for bit in range(_MASK_BITS)
        if mask >> bit & 1
    )


def _live_nvlinks(handle: Any) -> int:
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    return sum(bool(_optional(pynvml.nvmlDeviceGetNvLinkState, handle, link)) for link in links)


def _nvlink_peers(handles: list[Any]) -> list[frozenset[int]]:
    """Live links are not enough: bridged cards are joined only in pairs."""
    linked = [index for index, handle in enumerate(handles) if _live_nvlinks(handle)]

    def joined(a: int, b: int) -> bool:
        kind = pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        status = _optional(pynvml.nvmlDeviceGetP2PStatus, handles[a], handles[b], kind)
        return status in (None, pynvml.NVML_P2P_STATUS_OK)

    return [
        frozenset(b for b in linked if a in linked and a != b and joined(a, b))
        for a in range(len(handles))
    ]


def _memory(handle: Any) -> int | None:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return (memory.total or None) if memory else None


def _cache_traits(handle: Any) -> tuple[int | None, ...]:
    return (
        _memory(handle),
        _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        _live_nvlinks(handle),
        _optional(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle),
        _optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
    )


def _mig_slices(gpu: Gpu, handle: Any) -> Iterator[Gpu]:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return
    for index in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if part := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            uuid = pynvml.nvmlDeviceGetUUID(part)
            yield replace(gpu, name=f"{gpu.name} MIG", uuid=uuid, memory_bytes=_memory(part))


def _gpus() -> Iterator[Gpu]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # A cgroup hides the GPUs of other jobs like this, and CUDA does not count them.
        with contextlib.suppress(pynvml.NVMLError_NoPermission):
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    for index, (handle, peers) in enumerate(zip(handles, _nvlink_peers(handles), strict=True)):
        running = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        drawing = _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or ()
        gpu = Gpu(
            index=index,
            name=pynvml.nvmlDeviceGetName(handle),
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            memory_bytes=_memory(handle),
            cpus=_near_cpus(handle),
            nvlink_peers=peers,
            other_processes=tuple(process.pid for process in running),
            process_bytes=tuple(process.usedGpuMemory for process in running),
            drawing_processes=tuple(process.pid for process in drawing),
            cache_traits=_cache_traits(handle),
        )
        yield from list(_mig_slices(gpu, handle)) or [gpu]


def detect() -> Inventory:
    try:
        pynvml.nvmlInit()
        try:
            driver = _optional(pynvml.nvmlSystemGetDriverVersion) or "unknown"
            return Inventory(gpus=tuple(_gpus()), driver=driver)
        finally:
            _optional(pynvml.nvmlShutdown)
    except pynvml.NVMLLibraryMismatchError:
        raise UsageError(
            "the NVIDIA driver is too old for JAX: its NVML lacks a function that jaxrig needs",
            remedy=f"install driver {OLDEST_DRIVER[12]} or newer; gpu=cpu runs without it",
        ) from None
    except pynvml.NVMLError as error:
        no_library = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        if no_library and not os.path.exists("/dev/nvidiactl"):
            return Inventory()
        raise UsageError(
            f"the NVIDIA driver does not work: NVML says {str(error)!r}",
            remedy=f"{_REMEDIES.get(error.value, 'check nvidia-smi')}; gpu=cpu runs without it",
        ) from None
