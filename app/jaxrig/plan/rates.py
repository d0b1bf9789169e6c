"""How long one kernel or one collective takes on a GPU. Every constant of the estimate is here.

Each constant is a physical quantity and the same for all models. docs/plan.md gives the source of
each, and says which were set on the published steps that benchmarks/calibration.py compares with.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxrig.hardware import catalog
from jaxrig.hardware.catalog import GpuModel
from jaxrig.plan.operations import TRANSFERS, Kernel, Start
from jaxrig.util.errors import UsageError

# The best single matmul, as a share of the data sheet's peak: in 16 bits or more, and in 8.
# By compute capability. Ampere is not held back by its power limit, as later GPUs are.
_BEST_MATMUL = {(8, 0): (0.87, 0.87), (9, 0): (0.80, 0.71), (10, 0): (0.78, 0.76)}
_UNMEASURED_LIKE = (9, 0)
# What a training step keeps of that best: its shapes are not the best, and the GPU runs hot.
SUSTAINED, SUSTAINED_FP8 = 0.89, 0.93
# Flash attention against that rate. It reaches half of that share at this many keys.
_ATTENTION_FORWARD, _ATTENTION_BACKWARD, _ATTENTION_HALF_RATE_KEYS = 0.92, 0.76, 1024
MEMORY_SHARE = 0.85  # of the memory's bandwidth
KERNEL_SECONDS = 3e-6
# NCCL's kernels take cores and memory bandwidth from the kernels that run beside them.
BESIDE_COLLECTIVE = 1.19
LINK_SHARE = 0.75  # of NVLink's or PCIe's bandwidth
NETWORK_SHARE = 0.75


@dataclass(frozen=True)
class _Protocol:
    """NCCL takes the faster of its protocols for each message. The times are in seconds."""

    start: float
    hop_in_host: float
    hop_between_hosts: float
    bandwidth_share: float


_PROTOCOLS = (
    _Protocol(start=6.6e-6, hop_in_host=0.6e-6, hop_between_hosts=2.7e-6, bandwidth_share=0.125),
    _Protocol(start=16e-6, hop_in_host=3.4e-6, hop_between_hosts=14e-6, bandwidth_share=1.0),
)


@dataclass(frozen=True, kw_only=True)
class Ceilings:
    """What `jaxrig bench bench.ceilings=true` measured, on `devices` GPUs of `hosts` hosts."""

    devices: int
    hosts: int
    tflops: Mapping[str, float] = field(default_factory=dict)  # by precision
    # By kind of collective: (bytes, seconds), in order of size.
    collectives: Mapping[str, tuple[tuple[int, float], ...]] = field(default_factory=dict)


def precision_of(dtype: str) -> str:
    """The matmul unit that an HLO element type uses, by the name that the catalog has for it."""
    if dtype.startswith(("f8", "f6", "f4", "s8", "u8", "s4", "u4")):
        return "fp8"
    return {"bf16": "bf16", "f16": "fp16"}.get(dtype, "fp32")


def peak_flops(gpu: GpuModel, precision: str) -> float:
    """The data sheet's FLOP/s. A format that has no unit on this GPU runs as the next wider."""
    widening = {"fp8": ("fp8", "fp16"), "fp16": ("fp16",), "bf16": ("bf16",), "fp32": ()}
    peaks = (gpu.peak_tflops(name) for name in widening[precision])
    return 1e12 * next((peak for peak in peaks if peak), gpu.fp32_tflops)


def _traffic(kind: str, size: float, devices: int) -> float:
    """The bytes that cross each link of a ring."""
    if kind in TRANSFERS:
        return size
    return _passes(kind) * size * (devices - 1) / devices


def _passes(kind: str) -> int:
    return 2 if kind == "all-reduce" else 1


@dataclass(frozen=True)
class Rates:
    gpu: GpuModel
    per_host: int
    ceilings: Ceilings | None = None

    def matmul_rate(self, precision: str) -> float:
        """FLOP/s. A precision that the ceilings lack is scaled as one that they have."""
        measured = self.ceilings.tflops if self.ceilings else {}
        like = next(
            (name for name in (precision, "bf16", "fp16", "fp32") if name in measured), None
        )
        if like is None:
            return self._published_rate(precision)
        return 1e12 * measured[like] * self._published_rate(precision) / self._published_rate(like)

    def _published_rate(self, precision: str) -> float:
        wider, fp8 = _BEST_MATMUL.get(self.gpu.capability, _BEST_MATMUL[_UNMEASURED_LIKE])
        if precision == "fp8" and self.gpu.peak_tflops("fp8"):
            return peak_flops(self.gpu, precision) * fp8 * SUSTAINED_FP8
        return peak_flops(self.gpu, precision) * wider * SUSTAINED

    def _flops_per_second(self, kernel: Kernel) -> float:
        if not kernel.tensor_cores:
            gpu = self.gpu
            return SUSTAINED * 2e9 * gpu.cores * gpu.fpus_per_core * gpu.clock_ghz
        rate = self.matmul_rate(precision_of(kernel.dtype))
        if kernel.attention:
            rate *= _ATTENTION_BACKWARD if kernel.backward else _ATTENTION_FORWARD
        if kernel.keys:
            rate *= kernel.keys / (kernel.keys + _ATTENTION_HALF_RATE_KEYS)
        return rate

    def kernel_seconds(self, kernel: Kernel) -> float:
        """With no collective beside it.

        A matmul's arithmetic and its memory traffic draw on one power budget, so their times add.
        That makes the matmuls of a narrow model slower for their FLOPs than those of a broad one.
        Attention's rate was measured with its traffic in it.
        """
        arithmetic = kernel.flops / self._flops_per_second(kernel)
        memory = kernel.bytes / (self.gpu.memory_bytes_per_second * MEMORY_SHARE)
        if kernel.attention:
            return KERNEL_SECONDS + max(arithmetic, memory)
        return KERNEL_SECONDS + arithmetic + memory

    def collective_seconds(self, start: Start) -> float:
        """A ring, at the speed of its slowest link. Each GPU brings its own network card."""
        devices = len(start.group)
        on_hosts = Counter(device // self.per_host for device in start.group)
        hosts = len(on_hosts)
        if (measured := self._measured_seconds(start, hosts)) is not None:
            return measured
        bandwidth = self._bandwidth(start.kind, hosts, cards=min(on_hosts.values()))
        traffic = _traffic(start.kind, start.bytes, devices)
        return min(
            _passes(start.kind)
            * ((devices - hosts) * protocol.hop_in_host + (hosts - 1) * protocol.hop_between_hosts)
            + protocol.start
            + traffic / (bandwidth * protocol.bandwidth_share)
            for protocol in _PROTOCOLS
        )

    def _bandwidth(self, kind: str, hosts: int, cards: int) -> float:
        link = self.gpu.link_bytes_per_second * LINK_SHARE
        card = self.gpu.network_bytes_per_second * NETWORK_SHARE
        if (ceilings := self.ceilings) and ceilings.collectives:
            kind = kind if kind in ceilings.collectives else next(iter(ceilings.collectives))
            size, seconds = ceilings.collectives[kind][-1]
            measured = _traffic(kind, size, ceilings.devices) / seconds
            if ceilings.hosts == 1:
                link = measured
            else:
                link, card = max(link, measured), measured * ceilings.hosts / ceilings.devices
        if hosts == 1:
            return link
        # An all-to-all is no ring: each GPU sends its own data through its own card.
        return min(link, card if "all-to-all" in kind else cards * card)

    def _measured_seconds(self, start: Start, hosts: int) -> float | None:
        """Between the measured sizes, where the ceilings hold this very collective."""
        ceilings = self.ceilings
        if ceilings is None or (len(start.group), hosts) != (ceilings.devices, ceilings.hosts):
            return None
        if start.kind not in ceilings.collectives:
            return None
        sizes, seconds = zip(*ceilings.collectives[start.kind], strict=True)
        if start.bytes < sizes[0]:
            return None
        if start.bytes > sizes[-1]:
            return seconds[-1] * start.bytes / sizes[-1]
        return float(np.interp(start.bytes, sizes, seconds))


_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float8_e4m3fn": "fp8"}
_MEASURE = "run `jaxrig bench bench.ceilings=true` on such GPUs, and name its ceilings.json"


def _positive(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return value


def _rates(result: dict[str, Any]) -> Ceilings:
    collectives: dict[str, list[tuple[int, float]]] = {}
    for row in result["collectives"]:
        point = (_positive(row["bytes"]), _positive(row["seconds"]))
        collectives.setdefault(row["kind"], []).append(point)
    return Ceilings(
        devices=_positive(result["hardware"]["devices"]),
        hosts=_positive(result["hardware"]["hosts"]),
        tflops={
            _PRECISIONS[row["dtype"]]: _positive(row["tflops"])
            for row in result["matmuls"]
            if row["dtype"] in _PRECISIONS
        },
        collectives={kind: tuple(sorted(points)) for kind, points in collectives.items()},
    )


def load(name: str, gpu: GpuModel) -> Ceilings:
    """From the file, or from the run folder that holds it."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "ceilings.json"
    try:
        result = json.loads(path.read_bytes())
        ceilings, measured_on = _rates(result), str(result["hardware"]["gpu"] or "the CPU")
    except OSError as error:
        raise UsageError(
            f"cannot read target.ceilings={path}: {error.strerror}", remedy=_MEASURE
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"target.ceilings={path} is not a file of ceilings: {why}", remedy=_MEASURE
        ) from None
    key = catalog.identify(measured_on)
    if key is None or catalog.lookup(key) != gpu:
        raise UsageError(
            f"target.ceilings={path} was measured on {measured_on}, but the target is {gpu.name}",
            remedy=_MEASURE,
        )
    return ceilings
