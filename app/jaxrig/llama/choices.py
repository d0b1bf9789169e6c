"""The built-in model's automatic choices: the fastest program that fits. Needs no JAX."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

from jaxrig.config import layout
from jaxrig.config.layout import Devices
from jaxrig.config.schema import Config
from jaxrig.config.sizing import MEMORY_FRACTION
from jaxrig.hardware import cudnn
from jaxrig.llama import memory
from jaxrig.llama.config import KEEPABLE, REMAT_SETS, ModelConfig
from jaxrig.util.errors import UsageError

# Shares of a GPU's memory.
ROOMY_FRACTION = 0.8  # conf/xla/unrolled.yaml lets JAX take more than this where it is needed
_ROUGHNESS = 0.1  # left for what the arithmetic misses
_MOST_FRACTION = 0.9  # what conf/xla/unrolled.yaml lets JAX take
_TIGHT_FRACTION = 0.68  # XLA's scheduler aims to stay under about 0.76

_ATTENTION_SLOWNESS = 1.3  # a FLOP of attention takes about this many times a matmul's
_USUAL_RANK = 16
_CHUNK_TOKENS = 4096  # enough for the head's matmuls to run at their full rate
_GROWTH_FACTORS = (1, 2, 4, 8, 16, 32, 64, 128)


def _with_model(config: Config, **choice: Any) -> Config:
    return replace(config, model=replace(config.model, **choice))


def _cudnn_obstacle(config: Config, capability: cudnn.Capability | None) -> str | None:
    if config.gpu.name == "cpu":
        return "gpu=cpu"
    capability = capability or cudnn.assumed_capability(config.gpu.name)
    if not cudnn.has_attention(capability):
        return f"gpu={config.gpu.name}"
    if config.precision.name != "bf16":
        return f"precision={config.precision.name}"
    seq_len = config.train.seq_len
    if seq_len % cudnn.LENGTH_MULTIPLE:
        return f"the odd train.seq_len={seq_len}"
    return cudnn.obstacle(capability, config.model.head_width, seq_len, seq_len)


def _with_attention(config: Config, device: Devices) -> Config:
    asked, obstacle = config.model.attention, _cudnn_obstacle(config, device.capability)
    if asked == "cudnn" and obstacle:
        raise UsageError(
            f"model.attention=cudnn does not work with {obstacle}",
            remedy="use model.attention=auto",
        )
    if asked != "auto":
        return config
    fused = config.gpu.flash_attention and not obstacle
    return _with_model(config, attention="cudnn" if fused else "xla")


def _check_precision(config: Config) -> None:
    if config.precision.matmuls == "fp8" and config.lora.base == "int8":
        raise UsageError(
            "precision=fp8 multiplies FP8 weights, and lora.base is int8",
            remedy="use lora.base=fp8, which is as small",
        )


def keeping(config: Config, kept: tuple[str, ...]) -> Config:
    """A set that has a name is stated by it, so that `model.remat` goes on telling the truth."""
    for name in ("matmuls", "attention", "full"):
        if REMAT_SETS[name] == kept:
            return _with_model(config, remat=name, keep=None)
    return _with_model(config, remat="auto", keep=kept)


def keep_override(model: ModelConfig) -> str:
    if model.keep is None:
        return f"model.remat={model.remat}"
    return f"model.keep=[{','.join(model.keep)}]"


def _keep_choices(config: Config) -> list[Config]:
    """Every choice of what to keep, from the one that recomputes least."""
    model, widths = config.model, memory.kept_widths(config.model)
    multiply_adds = {  # per token, to compute it again
        "qkv": widths["qkv"] * model.width,
        "attention": 2 * model.query_width * model.keys_per_query(config.train.seq_len),
        "out": model.width * model.query_width,
        "mlp": widths["mlp"] * model.width,
    }
    multiply_adds["attention"] *= _ATTENTION_SLOWNESS
    sets = [kept for size in range(len(KEEPABLE) + 1) for kept in combinations(KEEPABLE, size)]
    sets.sort(key=lambda kept: -sum(multiply_adds[name] for name in kept))
    return [keeping(config, kept) for kept in sets]


def _budget(config: Config, device: Devices) -> float:
    """The bytes that the arithmetic may come to."""
    assert device.bytes is not None
    if device.fraction is not None:
        return device.fraction * device.bytes
    return (ROOMY_FRACTION if config.xla.unroll else MEMORY_FRACTION) * device.bytes


def _own_tokens(config: Config) -> int:
    """Of each sequence, at one device's head."""
    sizes = layout.of(config)
    return config.train.seq_len // (sizes.cp * sizes.tp * sizes.pp)


def _chunked(config: Config) -> Config:
    if config.model.loss_chunks is not None:
        return config
    wanted = memory.tokens_per_device(config) / _CHUNK_TOKENS
    chunks = min(layout.divisors(_own_tokens(config)), key=lambda count: abs(count - wanted))
    return _with_model(config, loss_chunks=chunks if chunks > 1 else None)


def _with_loss_chunks(config: Config, device: Devices) -> Config:
    """Only where recomputing all layers is not enough, since small chunks make slower matmuls."""
    chunks, tokens = config.model.loss_chunks, _own_tokens(config)
    if chunks is not None and tokens % chunks:
        raise UsageError(
            f"model.loss_chunks={chunks} does not divide a device's {tokens} tokens of a sequence",
            remedy="use a number that does",
        )
    if device.bytes is None:
        return config
    whole, chunked = (memory.peak_bytes(keeping(c, ())) for c in (config, _chunked(config)))
    return _chunked(config) if whole > max(_budget(config, device), chunked) else config


def _misfit(config: Config, sizes: Mapping[str, int]) -> layout.Misfit | None:
    model, seq_len = config.model, config.train.seq_len
    fsdp, tp, pp = sizes["fsdp"], sizes["tp"], sizes["pp"]
    cp = config.parallel.cp or 1
    rows = {"width": model.width, "mlp_width": model.mlp_width}
    # (the axis to blame, the number of parts, what is split, its size)
    splits = [
        ("tp", tp, "model.kv_heads", model.kv_heads),
        ("tp", tp, "train.seq_len", seq_len),
        *(("tp", tp, f"model.{name}", size) for name, size in rows.items()),
        *(("fsdp", fsdp * tp, f"model.{name}", size) for name, size in rows.items()),
        ("pp", pp, "model.layers", model.layers),
        ("pp", pp * tp, "train.seq_len", seq_len),
        ("cp", cp * tp, "model.heads", model.heads),
        ("cp", cp * tp * pp, "train.seq_len", seq_len),
    ]
    for axis, parts, key, size in splits:
        if size % parts:
            return layout.Misfit(axis, f"{key}={size}")
    return None


def _with_cp(config: Config, device: Devices) -> Config:
    """The least that makes the global batch possible, and at which one sequence fits.

    It multiplies the accumulation by as much, so that the global batch is what it would have been.
    """
    train, parallel, devices = config.train, config.parallel, device.count
    if parallel.cp is not None or parallel.fill != "auto" or train.batch_per_device > 1:
        return config
    possible = []
    for cp in layout.divisors(devices):
        more = 1 if train.global_batch else cp
        candidate = replace(
            config,
            parallel=replace(parallel, cp=cp),
            train=replace(train, accumulate=train.accumulate * more),
        )
        try:
            laid_out = layout.settled(candidate, device, _misfit)
        except UsageError:
            if cp == 1 and (train.global_batch or devices) >= devices:  # no cp mends that fault
                return config
            continue
        needed = memory.peak_bytes(_chunked(keeping(laid_out, ())))
        if device.bytes is None or needed <= _MOST_FRACTION * device.bytes:
            return candidate
        possible.append(candidate)
    return possible[0] if possible else config


def _with_keep(config: Config, device: Devices) -> Config:
    model = config.model
    if model.remat != "auto":
        return _with_model(config, keep=None)
    if model.keep is not None:
        return keeping(config, model.kept)
    if device.bytes is None:
        return keeping(config, KEEPABLE)
    fitting = (c for c in _keep_choices(config) if memory.peak_bytes(c) <= _budget(config, device))
    return next(fitting, keeping(config, ()))


def _has_room(config: Config, device: Devices) -> bool:
    """Whether a choice that trades memory for speed fits."""
    if device.bytes is None:
        return False
    # Only cuDNN's kernel drops the attention scores: unrolled, XLA would keep its own.
    if memory.is_unrolled(config) and config.model.attention != "cudnn":
        config = _with_model(config, remat="none", keep=None)
    most = ROOMY_FRACTION if config.xla.unroll else MEMORY_FRACTION - _ROUGHNESS
    share = min(most, (device.fraction or 1) - _ROUGHNESS)
    return memory.peak_bytes(config) <= share * device.bytes


def _with_unroll(config: Config, device: Devices) -> Config:
    if config.model.unroll is not None:
        return config
    unrolled = _with_model(config, unroll=config.model.layers)
    wanted = (
        config.xla.unroll and config.parallel.pp == 1 and memory.keeps_all_matmuls(config.model)
    )
    if config.lora.rank:  # unrolled, XLA would hold a second copy of the frozen weights
        wanted = False
    return unrolled if wanted and _has_room(unrolled, device) else _with_model(config, unroll=1)


def _with_gather_once(config: Config, device: Devices) -> Config:
    if config.train.accumulate == 1 or layout.axis_sizes(config.parallel)["fsdp"] == 1:
        return _with_model(config, gather_once=None, reduce_once=None)
    if config.model.gather_once is not None:
        return config
    once = _with_model(config, gather_once=True)
    if config.model.reduce_once or config.gpu.name == "cpu":
        return once
    ways = [once]
    if memory.is_unrolled(config):  # such layers hold their whole weights anyway
        gathering = _with_model(once, reduce_once=False)
        # On NVLink, reducing a microbatch's gradients costs less than adding them to whole sums.
        ways = [gathering] if device.nvlink else [once, gathering]
    fitting = (way for way in ways if _has_room(way, device))
    return next(fitting, _with_model(config, gather_once=False))


def _other_layout(config: Config, fits: Callable[[Config], bool]) -> str | None:
    """The fewest devices on which the model fits, fully sharded and keeping nothing."""
    parallel, devices = config.parallel, layout.of(config).devices
    for factor in _GROWTH_FACTORS:
        count = devices * factor
        for cp in layout.divisors(math.gcd(count, config.model.heads, config.train.seq_len)):
            sharded = replace(parallel, dp=1, tp=1, pp=1, microbatches=1, cp=cp, fsdp=count // cp)
            is_new = layout.describe(sharded) != layout.describe(parallel)
            if fits(_chunked(keeping(replace(config, parallel=sharded), ()))):
                words = [f"target.count={count}"] if factor > 1 else []
                words += ["parallel=fsdp", "model.remat=full"]
                words += [f"parallel.cp={cp}"] if cp > 1 else []
                return " ".join(words) if is_new else None
    return None


def _smaller_microbatch(config: Config, fits: Callable[[Config], bool]) -> str | None:
    """With accumulation, so that the global batch stays what it was."""
    train = config.train
    for parts in layout.divisors(train.batch_per_device)[1:]:
        rows, accumulate = train.batch_per_device // parts, train.accumulate * parts
        if fits(
            replace(config, train=replace(train, batch_per_device=rows, accumulate=accumulate))
        ):
            return f"train.batch_per_device={rows} train.accumulate={accumulate}"
    return None


def _with_lora(config: Config, fits: Callable[[Config], bool]) -> str | None:
    """The least of LoRA that fits, keeping nothing."""
    words = [] if config.lora.rank else [f"lora.rank={_USUAL_RANK}"]
    lora = replace(config.lora, rank=config.lora.rank or _USUAL_RANK)
    small = "fp8" if config.precision.matmuls == "fp8" else "int8"
    for base, more in ((lora.base, []), (small, [f"lora.base={small}"])):
        if words + more and fits(keeping(replace(config, lora=replace(lora, base=base)), ())):
            return " ".join(words + more)
    return None


def choose(config: Config, device: Devices) -> Config:
    """In order of what each is worth: a later choice gets the memory that is left."""
    _check_precision(config)
    config = _with_attention(config, device)
    config = layout.settled(_with_cp(config, device), device, _misfit)
    config = _with_loss_chunks(config, device)
    config = _with_keep(config, device)
    config = _with_unroll(config, device)
    return _with_gather_once(config, device)


def ways_to_fit(config: Config, peak_bytes: int, limit_bytes: float) -> list[str]:
    """By scaling the compiled peak with `memory`'s arithmetic, so these are estimates."""
    scale = peak_bytes / memory.peak_bytes(config)

    def fits(changed: Config) -> bool:
        # What the arithmetic misses under tp or pp says nothing of a layout without them.
        alike = (changed.parallel.tp, changed.parallel.pp) == (
            config.parallel.tp,
            config.parallel.pp,
        )
        return (scale if alike else 1 + _ROUGHNESS) * memory.peak_bytes(changed) <= limit_bytes

    keep = next((keep_override(c.model) for c in _keep_choices(config) if fits(c)), None)
    ways = [keep, _smaller_microbatch(config, fits), _other_layout(config, fits)]
    if config.model.pretrained or config.lora.rank or layout.of(config).devices == 1:
        ways.append(_with_lora(config, fits))
    return [way for way in ways if way] or ["a shorter train.seq_len, or a smaller model"]


def facts(config: Config, memory_bytes: int | None) -> dict[str, bool]:
    """`tight`: the step comes near the limit at which XLA gives up overlap. `fits`: it is known to
    fit under the raised limit, with no help from XLA."""
    found = {"unrolled": memory.is_unrolled(config)}
    if memory_bytes is None:
        return found
    share = memory.peak_bytes(config) / memory_bytes
    return found | {"tight": share > _TIGHT_FRACTION, "fits": share <= ROOMY_FRACTION}
