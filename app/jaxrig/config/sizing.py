"""The choices and sizes that follow from the model, the layout and the device's memory."""

import math
from dataclasses import replace

from jaxrig.config import layout
from jaxrig.config.schema import Config
from jaxrig.errors import UsageError
from jaxrig.hardware.inventory import Shape

MIB = 2**20
MEMORY_FRACTION = 0.75  # what JAX takes of a GPU unless told otherwise
# A script's layers are unknown. This is one layer of a 7B model.
ASSUMED_LAYER_PARAMETERS = 200_000_000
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
    in_flight = model.layers / sizes["pp"] if sizes["pp"] > 1 else 4
    weights = element * (in_flight * model.layer_parameters / sizes["tp"])
    return int(state + weights + 4 * model.vocab * model.width + activations + working)


def _remat(config: Config, memory_bytes: int | None) -> str:
    if config.model.remat != "auto":
        return config.model.remat
    if memory_bytes is None:
        return "matmuls"
    budget = MEMORY_FRACTION * memory_bytes
    fitting = (r for r in ("matmuls", "attention") if rough_peak_bytes(config, r) <= budget)
    return next(fitting, "full")


def settle(config: Config, shape: Shape, builtin: bool) -> Config:
    """The config with every `auto` of the layout and the model replaced by its choice."""
    config = replace(
        config, parallel=layout.resolve(config, shape.devices, shape.per_host, builtin)
    )
    config = replace(config, model=replace(config.model, attention=_attention(config)))
    return replace(config, model=replace(config.model, remat=_remat(config, shape.memory_bytes)))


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
