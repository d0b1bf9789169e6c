"""The choices and sizes that follow from the model, the layout and the device's memory."""

import math
from dataclasses import replace
from typing import Any

from jaxrig.config import layout
from jaxrig.config.schema import Config
from jaxrig.errors import UsageError
from jaxrig.hardware.inventory import Shape

MIB = 2**20
MEMORY_FRACTION = 0.75  # what JAX takes of a GPU unless told otherwise
_UNROLLED_FRACTION = 0.8  # conf/xla/unrolled.yaml lets JAX take more than this where it is needed
_ROUGHNESS = 0.1  # of the memory, left for what the arithmetic misses
_TIGHT_FRACTION = 0.68  # XLA's scheduler aims to stay under about 0.76
# A script's layers are unknown. This is one layer of a 7B model.
ASSUMED_LAYER_PARAMETERS = 200_000_000
KEEPS_MATMULS = ("none", "matmuls")
_CUDNN_MAX_HEAD_WIDTH = 128


def _attention(config: Config) -> str:
    model = config.model
    obstacles = {
        f"gpu={config.gpu.name}": config.gpu.name in ("cpu", "volta", "turing"),
        "precision=fp32": config.precision.name != "bf16",
        f"heads of width {model.head_width}": model.head_width % 8 != 0
        or model.head_width > _CUDNN_MAX_HEAD_WIDTH,
    }
    obstacle = next((text for text, applies in obstacles.items() if applies), None)
    if model.attention == "auto":
        return "cudnn" if config.gpu.flash_attention and not obstacle else "xla"
    if model.attention == "cudnn" and obstacle:
        raise UsageError(
            f"model.attention=cudnn does not work with {obstacle}",
            remedy="use model.attention=auto",
        )
    return model.attention


def is_unrolled(config: Config) -> bool:
    """Whether no loop over the layers is left."""
    return (config.model.unroll or 1) >= config.model.layers // (config.parallel.pp or 1)


def rough_peak_bytes(config: Config, remat: str) -> int:
    """A device's peak memory by arithmetic, to choose `remat`. `plan` reads the real one."""
    model, train, sizes = config.model, config.train, layout.axis_sizes(config.parallel)
    element = config.precision.compute_bytes
    tokens = train.batch_per_device * train.seq_len
    scores = model.heads * train.seq_len if model.attention == "xla" else 0
    matmuls = 4 * model.width + 2 * model.kv_width + 2 * model.mlp_width
    everything = 2 * matmuls + 4 * model.width + 4 * scores
    kept = {"full": model.width, "attention": 2 * model.width, "matmuls": matmuls}
    ticks = 1 + (sizes["pp"] - 1) / (config.parallel.microbatches or 1)
    activations = tokens * element * (model.layers * ticks * kept.get(remat, everything))
    working = tokens * max(element * everything // sizes["pp"], 2 * element * model.vocab)
    # Weights, two moments and gradients in fp32; and the whole weights that are in flight.
    state = 16 * model.parameters / (sizes["fsdp"] * sizes["tp"] * sizes["pp"])
    # Unrolled, XLA keeps a gathered weight for the backward pass instead of gathering it again.
    all_kept = sizes["pp"] > 1 or (is_unrolled(config) and remat in KEEPS_MATMULS)
    in_flight = model.layers / sizes["pp"] if all_kept else 4
    weights = element * (in_flight * model.layer_parameters / sizes["tp"])
    return int(state + weights + 4 * model.vocab * model.width + activations + working)


def _remat(config: Config, memory_bytes: int | None, fraction: float | None) -> str:
    if config.model.remat != "auto":
        return config.model.remat
    if memory_bytes is None:
        return "matmuls"
    budget = (fraction or MEMORY_FRACTION) * memory_bytes
    fitting = (r for r in ("matmuls", "attention") if rough_peak_bytes(config, r) <= budget)
    return next(fitting, "full")


def _unroll(config: Config, memory_bytes: int | None, fraction: float | None) -> int:
    model = config.model
    if model.unroll is not None:
        return model.unroll
    if not config.xla.unroll or config.parallel.pp != 1 or model.remat not in KEEPS_MATMULS:
        return 1
    if memory_bytes is None:
        return 1
    unrolled = replace(config, model=replace(model, unroll=model.layers))
    # Only cuDNN's kernel drops the attention scores: XLA would keep its own.
    peak = rough_peak_bytes(unrolled, model.remat if model.attention == "cudnn" else "none")
    share = min(_UNROLLED_FRACTION, (fraction or 1) - _ROUGHNESS)
    return model.layers if peak <= share * memory_bytes else 1


def is_tight(config: Config, memory_bytes: int | None) -> bool:
    """Whether a settled config comes near the limit at which XLA gives up overlap."""
    peak = rough_peak_bytes(config, config.model.remat)
    return memory_bytes is not None and peak > _TIGHT_FRACTION * memory_bytes


def settle(config: Config, shape: Shape, builtin: bool, fraction: float | None = None) -> Config:
    """The config with every `auto` of the layout and the model replaced by its choice.

    `fraction` is the share of a GPU's memory that the user gives JAX, if they have set one.
    """

    def with_model(**choice: Any) -> Config:
        return replace(config, model=replace(config.model, **choice))

    config = replace(
        config, parallel=layout.resolve(config, shape.devices, shape.per_host, builtin)
    )
    config = with_model(attention=_attention(config))
    config = with_model(remat=_remat(config, shape.memory_bytes, fraction))
    return with_model(unroll=_unroll(config, shape.memory_bytes, fraction) if builtin else 1)


def layer_sizes(config: Config, layer_parameters: int) -> dict[str, int]:
    """The output bytes of one layer's collectives, by the names that presets use for them."""
    sizes = layout.axis_sizes(config.parallel)
    gathered = layer_parameters / sizes["tp"]
    shard = gathered / sizes["fsdp"] * config.precision.reduce_bytes

    def threshold(size: float) -> int:
        return (math.floor(size / MIB) + 1) * MIB

    return {
        "layer_all_gather_bytes": threshold(gathered * config.precision.compute_bytes),
        "layer_reduce_scatter_bytes": threshold(shard),
        "layer_all_reduce_bytes": threshold(shard),
    }
