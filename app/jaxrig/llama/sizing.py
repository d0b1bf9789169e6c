"""What the built-in model tells the launcher. Needs no JAX."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jaxrig.config import groups, secrets
from jaxrig.config.layout import Misfit
from jaxrig.config.schema import Config
from jaxrig.config.sizing import Memory, Sizing
from jaxrig.llama import choices, config_json, memory
from jaxrig.llama.config import NOT_ARCHITECTURE, ModelConfig, adapters, count
from jaxrig.util import units
from jaxrig.util.errors import UsageError

_PRETRAINED = "pretrained"  # the option of the model group that model.pretrained chooses


@contextlib.contextmanager
def _hub_variables(config: Config) -> Iterator[None]:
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


class LlamaSizing(Sizing):
    kind = "builtin"

    def name(self, config: Config) -> str:
        return config.model.name

    def parameters(self, config: Config) -> int:
        return config.model.parameters

    def layer_parameters(self, config: Config) -> int:
        return config.model.layer_parameters

    def misfit(self, config: Config, sizes: Mapping[str, int]) -> Misfit | None:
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
                return Misfit(axis, f"{key}={size}")
        return None

    def download(self, config: Config) -> None:
        """Only config.json, so `plan` needs no weights."""
        if config.model.pretrained is not None:
            with _hub_variables(config):
                config_json.folder_of(config.model.pretrained)

    def complete(self, config: Config) -> Config:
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

    def suited(self, config: Config, devices: int) -> Config:
        if (
            config.data.path is None
            and config.checkpoint.dir is None
            and not config.model.pretrained
        ):
            return config
        from jaxrig.llama import suiting  # NumPy is slow to import

        with _hub_variables(config):
            return suiting.suited(config, devices, _context(config.model))

    def with_cp(
        self, config: Config, devices: int, device: Memory, lay_out: Callable[[Config], Config]
    ) -> Config:
        return choices.with_cp(config, devices, device, lay_out)

    def choose(self, config: Config, device: Memory) -> Config:
        return choices.choose(config, device)

    def choices(self, config: Config) -> dict[str, Any]:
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

    def facts(self, config: Config, memory_bytes: int | None) -> dict[str, bool]:
        return {
            "unrolled": memory.is_unrolled(config),
            **choices.memory_facts(config, memory_bytes),
        }

    def notes(self, config: Config) -> list[str]:
        model, train, notes = config.model, config.train, []
        if context := _context(model):
            if train.seq_len > context:
                notes.append(
                    f"train.seq_len={train.seq_len} is beyond the context of {model.pretrained}, "
                    f"{context} tokens: it has never seen such positions, and must learn them"
                )
        elif config.lora.rank and config.checkpoint.dir:
            notes.append("LoRA freezes random weights here: to fine-tune, set model.pretrained")
        if train.decay_steps is not None and train.decay_steps <= train.warmup_steps:
            notes.append(
                f"train.decay_steps={train.decay_steps} ends within the warm-up of "
                f"{train.warmup_steps} steps, so the rate falls to a tenth right after it"
            )
        return notes

    def memory_notes(self, config: Config, memory_bytes: int | None) -> list[str]:
        needed = memory.peak_bytes(config)
        if memory_bytes is None or needed <= memory_bytes:
            return []
        ways = choices.ways_to_fit(config, needed, choices.ROOMY_FRACTION * memory_bytes)
        return [
            f"{config.model.name} needs an estimated {units.size(needed)} on each GPU, which has "
            f"{units.size(memory_bytes)}; try {'; or '.join(ways)}"
        ]

    def ways_to_fit(self, config: Config, peak_bytes: int, limit_bytes: float) -> list[str]:
        return choices.ways_to_fit(config, peak_bytes, limit_bytes)

    def identity(self, config: Config) -> dict[str, Any]:
        model = asdict(config.model)
        identity = {f"model.{key}": model[key] for key in model if key not in NOT_ARCHITECTURE}
        lora = config.lora
        identity["lora.rank"] = lora.rank
        if lora.rank:
            identity |= {"lora.alpha": lora.scale * lora.rank, "lora.targets": list(lora.adapted)}
            identity["the seed of its base"] = (
                None if config.model.pretrained else config.train.seed
            )
        return identity

    def prepare(self, config: Config) -> dict[str, Any] | None:
        from jaxrig.data import corpus  # NumPy is slow to import, and a script needs none
        from jaxrig.llama import inputs

        _refuse_lora_of_nothing(config)
        with _hub_variables(config):
            training = corpus.prepare(config)  # a slip in data.path should not wait for a download
            inputs.refuse_wrong_data(config, training)
            inputs.Inputs(config).check()
        return corpus.summary(training)

    def with_length(self, config: Config) -> Config:
        from jaxrig.llama import suiting
        from jaxrig.llama.inputs import Inputs

        with _hub_variables(config):
            return suiting.with_length(config, Inputs(config).steps())
