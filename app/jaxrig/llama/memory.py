"""A device's peak memory by arithmetic, so that choices can be made before anything is compiled.

It is good to about a tenth. `plan` reads the real peak from the compiler.
"""

from jaxrig.config import layout
from jaxrig.config.schema import PRECISIONS, Config
from jaxrig.llama.config import BASE_BYTES, KEEPABLE, ModelConfig, adapters, count

FP32_BYTES = 4
STATE_COPIES = 4  # of each parameter in fp32: the weight, its gradient and Adam's two moments
PREFETCHED_LAYERS = 4  # a layer's weights and their gradients, and the same for the next layer
SCORE_COPIES = 4  # unfused attention holds its scores and their softmax, each in fp32
NORM_COPIES = 4  # the two norms' inputs, in fp32


def is_unrolled(config: Config) -> bool:
    """Whether no loop over the layers is left."""
    return (config.model.unroll or 1) >= config.model.layers // layout.of(config).pp


def keeps_all_matmuls(model: ModelConfig) -> bool:
    return model.kept == KEEPABLE


def kept_widths(model: ModelConfig) -> dict[str, int]:
    """The values per token that each entry of `model.keep` stands for."""
    return {
        "qkv": model.query_width + 2 * model.kv_width,
        "attention": model.query_width,
        "out": model.width,
        "mlp": 2 * model.mlp_width,
    }


def _whole_layer_width(config: Config) -> int:
    """The values per token of a layer that recomputes nothing."""
    model = config.model
    matmuls = model.width + sum(kept_widths(model).values())
    scores = model.heads * config.train.seq_len if model.attention == "xla" else 0
    mask = config.train.seq_len * layout.of(config).cp if config.data.isolates else 0
    # Each matmul's output passes through about one elementwise function, whose output counts too.
    return 2 * matmuls + NORM_COPIES * model.width + SCORE_COPIES * scores + mask


def tokens_per_device(config: Config) -> int:
    """Of a microbatch."""
    return config.train.batch_per_device * config.train.seq_len // layout.of(config).cp


def _activation_bytes(config: Config) -> float:
    """What all layers keep, and the larger of what one layer and the head need while they work."""
    model, stages = config.model, layout.of(config).pp
    per_layer = model.width + sum(kept_widths(model)[name] for name in model.kept)
    if model.remat == "none":
        per_layer = _whole_layer_width(config)
    if config.precision.matmuls == "fp8" and is_unrolled(config) and keeps_all_matmuls(model):
        # XLA keeps the linears' inputs too, in 8 bits, instead of making them again.
        inputs = 2 * model.width + model.query_width + model.mlp_width
        per_layer += inputs // config.precision.compute_bytes
    # A pipeline's stages also compute, and keep, while it fills and drains.
    bubble = 1 + (stages - 1) / layout.of(config).microbatches
    logits_and_gradient = 2 * model.vocab / (model.loss_chunks or 1)
    working = max(_whole_layer_width(config) / stages, logits_and_gradient)
    tokens = tokens_per_device(config)
    return tokens * config.precision.compute_bytes * (model.layers * bubble * per_layer + working)


def _gathered_layers(config: Config) -> int:
    """How many layers' whole weights a device holds at its peak."""
    stages = layout.of(config).pp
    # Unrolled, XLA keeps a gathered weight for the backward pass instead of gathering it again.
    keeps_weights = stages > 1 or (is_unrolled(config) and keeps_all_matmuls(config.model))
    if keeps_weights or config.model.gather_once:
        return config.model.layers // stages
    return PREFETCHED_LAYERS


def _lora_bytes(config: Config) -> float:
    model, sizes = config.model, layout.axis_sizes(config.parallel)
    stored = BASE_BYTES[config.lora.stored_as(config.precision.matmuls)]
    matrices = model.layers * model.layer_matrix_parameters
    base = stored * matrices + BASE_BYTES["bf16"] * (model.parameters - matrices)
    if config.precision.matmuls == "fp8" and stored > 1:
        base += matrices  # its copy in FP8
    unsharded = base / (sizes["tp"] * sizes["pp"])
    total = unsharded / sizes["fsdp"] + (unsharded if model.gather_once else 0)
    layers = 1 if sizes["fsdp"] == 1 else _gathered_layers(config)
    total += config.precision.compute_bytes * layers * model.layer_parameters / sizes["tp"]
    trained = count(model, adapters(model, config.lora)) / sizes["pp"]
    return total + STATE_COPIES * FP32_BYTES * trained


def _weight_bytes(config: Config) -> float:
    model, sizes = config.model, layout.axis_sizes(config.parallel)
    travelling = PRECISIONS[config.precision.matmuls].bytes
    unsharded = model.parameters / (sizes["tp"] * sizes["pp"])
    shard = unsharded / sizes["fsdp"]
    total = STATE_COPIES * FP32_BYTES * shard
    total += travelling * _gathered_layers(config) * model.layer_parameters / sizes["tp"]
    if model.reduces_once:
        total += FP32_BYTES * unsharded  # the sums of the microbatches' gradients
    elif model.gather_once:
        tables = model.parameters - model.layers * model.layer_parameters
        total += FP32_BYTES * shard + config.precision.compute_bytes * tables / sizes["tp"]
    elif config.train.accumulate > 1:
        total += (FP32_BYTES + travelling) * shard  # those sums, and the weights cast once
    return total


def peak_bytes(config: Config) -> int:
    """Of a config whose layout, attention and `keep` or `remat` are settled."""
    embedding_gradient = FP32_BYTES * config.model.vocab * config.model.width
    activations = _activation_bytes(config)
    if config.lora.rank:
        return int(_lora_bytes(config) + activations)
    if is_unrolled(config):  # XLA is then free to make that gradient while activations are held
        return int(_weight_bytes(config) + activations + embedding_gradient)
    return int(_weight_bytes(config) + max(activations, embedding_gradient))
