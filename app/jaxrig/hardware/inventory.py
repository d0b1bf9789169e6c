"""The GPUs of this host, what their generation can do, and which of them a job may use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxrig.util.errors import UsageError


@dataclass(frozen=True)
class Generation:
    first_capability: tuple[int, int] | None  # None: not a GPU
    matmul_units: tuple[str, ...]  # the precisions that it multiplies in hardware
    cudnn_attention: bool


# Oldest first. Blackwell spans 10.x (data centre) to 12.x (workstation).
GENERATIONS = {
    "cpu": Generation(None, ("fp32",), cudnn_attention=False),
    "volta": Generation((7, 0), ("fp32", "fp16"), cudnn_attention=False),
    "turing": Generation((7, 5), ("fp32", "fp16"), cudnn_attention=False),
    "ampere": Generation((8, 0), ("fp32", "fp16", "bf16"), cudnn_attention=True),
    "ada": Generation((8, 9), ("fp32", "fp16", "bf16", "fp8"), cudnn_attention=True),
    "hopper": Generation((9, 0), ("fp32", "fp16", "bf16", "fp8"), cudnn_attention=True),
    "blackwell": Generation((10, 0), ("fp32", "fp16", "bf16", "fp8"), cudnn_attention=True),
    "future": Generation((13, 0), ("fp32", "fp16", "bf16", "fp8"), cudnn_attention=True),
}


def abilities(name: str) -> Generation:
    """A user's own option of the `gpu` group is trusted with everything."""
    return GENERATIONS.get(name, GENERATIONS["future"])


def generation(capability: tuple[int, int]) -> str | None:
    """The `conf/gpu/` file for a compute capability, or None before Volta."""
    reached = [
        name
        for name, known in GENERATIONS.items()
        if known.first_capability and capability >= known.first_capability
    ]
    return reached[-1] if reached else None


OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA major version
# A virtual machine's share of a card is named for its GB and its kind: GRID T4-8Q, NVIDIA L4-6C.
VGPU_NAME = r"^GRID |-\d+(?:[ABCQ]|CME)$"


@dataclass(frozen=True, kw_only=True)
class Gpu:
    index: int  # NVML's, as nvidia-smi shows it
    name: str
    uuid: str
    capability: tuple[int, int]
    memory_bytes: int | None = None
    cpus: tuple[int, ...] = ()  # those near it; empty where NVML does not tell
    nvlink_peers: frozenset[int] = frozenset()
    other_processes: tuple[int, ...] = ()
    process_bytes: tuple[int | None, ...] = ()  # the memory that each of those holds
    drawing_processes: tuple[int, ...] = ()  # those of a desktop, which may compute as well
    # What XLA puts in its compile cache's key and can differ between GPUs of one model: memory,
    # top clock, live NVLinks, and the PCIe link's current generation and width. None: not known.
    cache_traits: tuple[int | None, ...] = ()

    @property
    def generation(self) -> str | None:
        return generation(self.capability)

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def is_vgpu(self) -> bool:
        return bool(re.search(VGPU_NAME, self.name))


@dataclass(frozen=True, kw_only=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None  # None: this host has no NVIDIA driver
    notes: tuple[str, ...] = ()
    hidden: int = 0  # how many more CUDA_VISIBLE_DEVICES leaves out


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A whole job's hardware, real or planned: all that its settings depend on."""

    hosts: int
    per_host: int
    nvlink: bool = False
    gpu_name: str | None = None
    memory_bytes: int | None = None

    @property
    def devices(self) -> int:
        return self.hosts * self.per_host


def joined_by_nvlink(gpus: tuple[Gpu, ...]) -> bool:
    indices = {gpu.index for gpu in gpus}
    return len(indices) > 1 and all(indices - {gpu.index} <= gpu.nvlink_peers for gpu in gpus)


def visible(gpus: tuple[Gpu, ...], listed: str | None) -> tuple[tuple[Gpu, ...], str | None]:
    """The GPUs that CUDA sees under this CUDA_VISIBLE_DEVICES, and why it cut the list short."""
    if listed is None:
        return gpus, None
    seen: list[Gpu] = []
    for entry in (entry.strip() for entry in listed.split(",")):
        if index := re.match(r"\+?[0-9]+", entry):  # like strtoul, CUDA ignores what follows
            matches = [gpu for gpu in gpus if gpu.index == int(index[0])][:1]
        else:
            by_uuid = entry.startswith(("GPU-", "MIG-"))
            matches = [gpu for gpu in gpus if by_uuid and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            if not entry and seen and listed.strip().endswith(","):
                break
            return tuple(seen), f"{entry!r} names {'several GPUs' if matches else 'no GPU'}"
        if matches[0] in seen:
            return (), f"{entry!r} is repeated"
        seen.append(matches[0])
    return tuple(seen), None


def _listing(gpus: tuple[Gpu, ...]) -> str:
    return "; ".join(f"{gpu.index}: {gpu.name} ({gpu.uuid[:12]})" for gpu in gpus)


def usable(found: Inventory, environ: Mapping[str, str]) -> Inventory:
    """The GPUs that a job gets. A host with a driver and none to use is an error."""
    if found.driver is None:
        return found
    major = found.driver.split(".")[0]
    if major.isdigit() and int(major) < OLDEST_DRIVER[12]:
        raise UsageError(
            f"NVIDIA driver {found.driver} is too old for JAX",
            remedy=f"install driver {OLDEST_DRIVER[12]} or newer",
        )
    if not found.gpus:
        raise UsageError(
            "the NVIDIA driver reports no GPU",
            remedy="check nvidia-smi, and that the job was given GPUs; or ask for gpu=cpu",
        )
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    gpus, cut = visible(found.gpus, listed)
    if not gpus:
        raise UsageError(
            f"CUDA_VISIBLE_DEVICES={listed!r} leaves no GPU: {cut if listed else 'it is empty'}",
            here=_listing(found.gpus),
            remedy="unset it or list GPUs from here (a container counts from 0), or use gpu=cpu",
        )
    _check_alike(gpus)
    notes = [f"CUDA_VISIBLE_DEVICES={listed!r} ends where {cut}"] if cut else []
    mixed_host = len({gpu.name for gpu in found.gpus}) > 1
    if mixed_host and listed and "-" not in listed and "CUDA_DEVICE_ORDER" not in environ:
        notes.append(
            f"CUDA_VISIBLE_DEVICES={listed} is read in nvidia-smi's order ({gpus[0].name}). "
            "CUDA may order unlike GPUs otherwise; UUIDs leave no doubt"
        )
    hidden = len(found.gpus) - len(gpus)
    return replace(found, gpus=gpus, notes=(*found.notes, *notes), hidden=hidden)


def _check_alike(gpus: tuple[Gpu, ...]) -> None:
    choose = "set CUDA_VISIBLE_DEVICES to the UUIDs or indices of the GPUs to use"
    if len({(gpu.name, gpu.capability) for gpu in gpus}) > 1:
        raise UsageError("the GPUs are of different models", here=_listing(gpus), remedy=choose)
    if len(gpus) > 1 and any(gpu.is_mig for gpu in gpus):
        raise UsageError(
            "NCCL does not work across MIG slices",
            here=_listing(gpus),
            remedy="name one slice in CUDA_VISIBLE_DEVICES, or turn MIG off",
        )
    if gpus[0].generation is None:
        capability = ".".join(map(str, gpus[0].capability))
        raise UsageError(
            f"{gpus[0].name} has compute capability {capability}, and jaxrig needs 7.0 (Volta)",
            remedy="use a newer GPU, or gpu=cpu",
        )
