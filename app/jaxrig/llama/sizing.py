"""What the built-in model tells the launcher. Needs no JAX."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxrig import migrations
from jaxrig.config import groups, secrets
from jaxrig.config.layout import Devices
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Description, Sizing
from jaxrig.hardware.cudnn import LENGTH_MULTIPLE
from jaxrig.llama import choices, config_json, memory
from jaxrig.llama.config import NOT_ARCHITECTURE, ModelConfig, adapters, count
from jaxrig.train import checkpoint_folder
from jaxrig.util import units
from jaxrig.util.errors import UsageError

_PRETRAINED = "pretrained"  # the option of the model group that model.pretrained chooses


@contextlib.contextmanager
def hub_variables(config: Config) -> Iterator[None]:
    """The launcher does the downloading, so it needs a ++env.HF_TOKEN as the ranks do."""
    given = {name: str(value) for name, value in config.env.items()} | secrets.revealed(config.env)
    wanted = {name: value for name, value in given.items() if name.startswith("HF_")}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


def _check_not_overridden(given: ModelConfig, read: ModelConfig) -> None:
    """The weights fix the architecture, so a user's own value would silently do nothing."""
    unset = groups.packaged("config")["model"] | groups.packaged(f"model/{_PRETRAINED}")["model"]
    theirs = asdict(read)
    for key, value in asdict(given).items():
        if key not in NOT_ARCHITECTURE and value not in (unset[key], theirs[key]):
            raise UsageError(
                f"model.{key}={value}, but {given.pretrained} has {theirs[key]}",
                remedy=f"leave model.{key} out, or change config.json in a copy of the model",
            )


def _trained(config: Config) -> int:
    return count(config.model, adapters(config.model, config.lora))


def flops_per_token(config: Config) -> int:
    """A frozen matrix has no gradient, which is a third of its FLOPs."""
    model = config.model
    flops = model.flops_per_token(config.train.seq_len)
    if config.lora.rank is None:
        return flops
    frozen = model.layers * model.layer_matrix_parameters + model.width * model.vocab
    return flops - 2 * frozen + 6 * _trained(config)


def _context(model: ModelConfig) -> int | None:
    if model.pretrained is None:
        return None
    source = config_json.folder_of(model.pretrained) / config_json.CONFIG
    return config_json.context_of(config_json.read_json(source))


def _refuse_lora_of_nothing(config: Config) -> None:
    names_a_model = any(key.partition(".")[0] == "model" for key in config.given)
    if config.lora.rank and config.data.path is not None and not names_a_model:
        raise UsageError(
            "lora.rank is set and no model is, so LoRA would freeze random weights",
            remedy="set model.pretrained to a Hugging Face id or a folder",
        )


def _with_pretrained_sizes(config: Config) -> Config:
    """Only config.json is fetched, so `plan` needs no weights."""
    model = config.model
    if model.pretrained is None:
        if model.name == _PRETRAINED:
            raise UsageError(
                "model=pretrained names no model", remedy="set model.pretrained=<id or folder>"
            )
        return config
    folder = config_json.folder_of(model.pretrained)
    read = config_json.with_keys(model, config_json.read(folder / config_json.CONFIG))
    _check_not_overridden(model, read)
    return replace(config, model=replace(read, name=Path(model.pretrained).name or folder.name))


def _with_its_tokens(config: Config) -> Config:
    """A resumed adapter has the rows that it began with. `prepare` finds those of a new one."""
    lora, vocab = config.lora, config.model.vocab
    if lora.tokens and max(lora.tokens) >= vocab:
        raise UsageError(
            f"lora.tokens has {max(lora.tokens)}, and the model has {vocab:,} tokens",
            remedy="give ids below that, or leave lora.tokens out",
        )
    step = checkpoint_folder.newest(config) if lora.rank and lora.tokens is None else None
    if step is None:
        return config
    tokens = tuple(migrations.lineage(step)["lora_tokens"])
    return replace(config, lora=replace(lora, tokens=tokens))


def _choices(config: Config) -> dict[str, Any]:
    model = config.model
    key, _, kept = choices.keep_override(model).partition("=")
    made = {"model.attention": model.attention, key: kept, "model.unroll": model.unroll}
    if model.loss_chunks:
        made["model.loss_chunks"] = model.loss_chunks
    if config.lora.rank:
        made["lora.base"] = config.lora.stored_as(config.precision.matmuls)
    if config.train.accumulate > 1:
        made["train.accumulate"] = config.train.accumulate
    if model.gather_once is not None:
        made["model.gather_once"] = str(model.gather_once).lower()
    if model.gather_once and not model.reduces_once:
        made["model.reduce_once"] = "false"
    return made


def _notes(config: Config, memory_bytes: int | None) -> Iterator[str]:
    model, train = config.model, config.train
    context = _context(model)
    if context and train.seq_len > context:
        yield (
            f"train.seq_len={train.seq_len} is beyond the context of {model.pretrained}, "
            f"{context} tokens: it has never seen such positions, and must learn them"
        )
    could_fuse = config.gpu.flash_attention and config.precision.name == "bf16"
    if could_fuse and model.attention == "xla" and "model.attention" not in config.given:
        cause = f"heads of width {model.head_width} on this GPU"
        if train.seq_len % LENGTH_MULTIPLE:
            cause = f"the odd train.seq_len={train.seq_len}"
        yield f"attention is not fused, and so is slower and larger: cuDNN does not take {cause}"
    if config.lora.rank and config.checkpoint.dir and model.pretrained is None:
        yield "LoRA freezes random weights here: to fine-tune, set model.pretrained"
    if train.decay_steps is not None and train.decay_steps <= train.warmup_steps:
        yield (
            f"train.decay_steps={train.decay_steps} ends within the warm-up of "
            f"{train.warmup_steps} steps, so the rate falls to a tenth right after it"
        )
    needed = memory.peak_bytes(config)
    if memory_bytes is not None and needed > memory_bytes:
        ways = choices.ways_to_fit(config, needed, choices.ROOMY_FRACTION * memory_bytes)
        yield (
            f"{model.name} needs an estimated {units.size(needed)} on each GPU, which has "
            f"{units.size(memory_bytes)}; try {'; or '.join(ways)}"
        )


def _identity(config: Config) -> dict[str, Any]:
    model = asdict(config.model)
    identity = {f"model.{key}": model[key] for key in model if key not in NOT_ARCHITECTURE}
    lora = config.lora
    identity["lora.rank"] = lora.rank
    if lora.rank:
        identity |= {"lora.alpha": lora.scale * lora.rank, "lora.targets": list(lora.adapted)}
        identity["lora.tokens"] = list(lora.tokens or ())
        identity["the seed of its base"] = None if config.model.pretrained else config.train.seed
    return identity


class LlamaSizing(Sizing):
    kind = "builtin"

    def settle(self, config: Config, devices: Devices) -> Config:
        with hub_variables(config):
            config = _with_its_tokens(_with_pretrained_sizes(config))
            if config.data.path or config.checkpoint.dir or config.model.pretrained:
                from jaxrig.llama import suiting  # NumPy is slow to import

                config = suiting.suited(config, devices.count, _context(config.model))
        return choices.choose(config, devices)

    def describe(self, config: Config, memory_bytes: int | None = None) -> Description:
        size = f"({config.model.parameters:,} parameters)"
        if config.lora.rank:
            size += f" with LoRA of rank {config.lora.rank} ({_trained(config):,} trained)"
        return Description(
            name=config.model.name,
            size=size,
            layer_parameters=config.model.layer_parameters,
            identity=_identity(config),
            choices=_choices(config),
            facts=choices.facts(config, memory_bytes),
            notes=tuple(_notes(config, memory_bytes)),
            ways_to_fit=partial(choices.ways_to_fit, config),
        )

    def prepare(self, config: Config) -> tuple[Config, dict[str, Any] | None]:
        from jaxrig.data import corpus
        from jaxrig.llama import inputs, suiting, untrained

        _refuse_lora_of_nothing(config)
        with hub_variables(config):
            training = corpus.prepare(config)  # a slip in data.path should not wait for a download
            inputs.refuse_wrong_data(config, training)
            opened = inputs.Inputs(config)
            opened.check()
            config = untrained.with_tokens(config, opened.weights, training)
        steps, passes = opened.length()
        summary = corpus.summary(training)
        return suiting.with_length(config, steps), summary and summary | {"passes": passes}
