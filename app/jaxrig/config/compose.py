"""Overrides and the detected hardware in, one typed Config out.

Hydra is given three things: an option for each group, what YAML files gave for single keys, and the
other overrides as typed. Text (paths, flags, variables) is set afterwards, past Hydra's grammar.
"""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jaxrig.config import experiment, groups, preset_source, secrets, typed
from jaxrig.config.groups import keys
from jaxrig.config.overrides import (
    ENV_PREFIX,
    FLAG_PREFIX,
    Override,
    Overrides,
    merged,
    names_in,
    parse,
    value_of,
)
from jaxrig.config.schema import Config
from jaxrig.util.errors import UsageError, closest
from jaxrig.util.versions import UPGRADE

PRESET_FORMAT = 1
PRETRAINED = "pretrained"  # the model option that model.pretrained stands for
_FILED = "_filed"  # the group, in Hydra's store, that holds what YAML files gave
# Hydra composes a config for its own logging and help beside ours, which costs every launch time.
_UNUSED = [f"~hydra/{group}" for group in ("job_logging", "hydra_logging", "help", "hydra_help")]
_UNKNOWN_MEMORY_BYTES = 8 * 2**30
# Left empty, as by a shell variable that is not set, these would train on or keep something else.
_NEVER_EMPTY = ("data.", "model.pretrained", "checkpoint.dir")


def chosen(overrides: Overrides, group: str) -> str:
    value = value_of(overrides, group)
    return groups.default_option(group) if value is None else value


def _fitting_model(generation: str, memory_bytes: int | None) -> str:
    gib = 0 if generation == "cpu" else (memory_bytes or _UNKNOWN_MEMORY_BYTES) / 2**30
    floors = groups.packaged("model/auto")["floors"]
    return max((name for name in floors if floors[name] <= gib), key=floors.get)


def _model_option(overrides: Overrides, generation: str, memory_bytes: int | None) -> str:
    choice = chosen(overrides, "model")
    if value_of(overrides, "model.pretrained") in (None, "null"):
        return _fitting_model(generation, memory_bytes) if choice == "auto" else choice
    if choice not in ("auto", PRETRAINED):
        raise UsageError(
            f"model={choice} and model.pretrained both name a model",
            remedy="leave model= out: a pretrained model brings its own sizes",
        )
    return PRETRAINED


def _is_written_out(override: Override) -> bool:
    """Whether it holds a group's whole option, from a run's config.yaml."""
    return override.key in groups.GROUPS and bool(override.filed and override.filed.keys)


def _group_words(overrides: Overrides, generation: str, memory_bytes: int | None) -> Iterator[str]:
    written_out = {override.key for override in overrides if _is_written_out(override)}
    for group in groups.GROUPS:
        choice = generation if group == "gpu" else chosen(overrides, group)
        if group in written_out:
            yield f"~{group}"
        elif group in groups.LAYERED:
            yield f"~{group}"
            for name in dict.fromkeys(names_in(choice)):
                groups.check_option(group, name)
                yield f"+{group}@{group}.options.{_slot(name)}='{name}'"
        elif group in groups.COMBINED:
            names = list(dict.fromkeys(names_in(choice)))
            for name in names:
                groups.check_option(group, name)
            yield f"{group}={names}"
        else:
            if group == "model":
                choice = _model_option(overrides, generation, memory_bytes)
            groups.check_option(group, choice)
            yield f"{group}='{choice}'"


def _slot(name: str) -> str:
    """An option's name as a config key."""
    return re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)


def _unknown_key(key: str) -> UsageError:
    known = [*groups.GROUPS, *keys()]
    same_ending = next((name for name in known if name.endswith(f".{key}")), None)
    near, remedy = same_ending or closest(key, known), None
    if key.startswith("xla_"):
        remedy = f"write ++{FLAG_PREFIX}{key}=..."
    elif key.isupper():
        remedy = f"write ++{ENV_PREFIX}{key}=..."
    elif key.startswith("workload."):
        near, remedy = None, f"add a key with a plus sign: +{key}=..."
    elif key in known:
        near, remedy = None, f"this option does not set it, so add it: +{key}=..."
    return UsageError(
        f"there is no config key {key}",
        closest=near,
        remedy=remedy or f"{typed.help_for(near or key)} lists the keys",
    )


def _explain(error: BaseException) -> UsageError:
    """Hydra's errors have no fields, so the key is read from the text."""
    text = str(error)
    if unknown := re.search(r"Could not override '([^']+)'", text):
        return _unknown_key(unknown[1])
    cause = error.__cause__ or error
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return UsageError(
            f"bad value for {cause.full_key}: {str(cause).splitlines()[0]}",
            remedy=f"{typed.help_for(cause.full_key)} shows each key with a value of its type",
        )
    text = re.split("See https|Config search path", text)[0]
    return UsageError(
        f"cannot read the config: {' '.join(text.split())}",
        remedy="check the preset's YAML, and quote a value that holds spaces or punctuation",
    )


def _with_text(config: Config, override: Override) -> Config:
    if override.prefix == "~":
        raise UsageError(
            f"{override} cannot remove a setting", remedy="give it the value you want instead"
        )
    key, text = override.key, override.text
    if key.startswith(ENV_PREFIX):
        name = key.removeprefix(ENV_PREFIX)
        return replace(config, env=config.env | {name: secrets.hide(name, text)})
    if key.startswith(FLAG_PREFIX):
        flags = config.xla.flags | {key.removeprefix(FLAG_PREFIX): text}
        return replace(config, xla=replace(config.xla, flags=flags))
    section, _, name = key.rpartition(".")
    change: dict[str, Any] = {name: None if override.value in ("null", "") else text}
    if section:
        change = {section: replace(getattr(config, section), **change)}
    return replace(config, **change)


def _check_formats(plain: dict[str, Any]) -> None:
    """Ahead of the schema, which would only complain of a newer format's keys."""
    for name, option in (plain.get("xla") or {}).get("options", {}).items():
        if isinstance(option, dict) and option.get("format", PRESET_FORMAT) != PRESET_FORMAT:
            raise UsageError(
                f"xla={name} has format {option['format']}, and this jaxrig reads {PRESET_FORMAT}",
                remedy=UPGRADE,
            )


def _without_secrets(tree: dict[str, Any], section: str = "") -> dict[str, Any]:
    """With stand-ins in every `env`, and for `env.NAME` among a preset's overrides."""
    shown = {}
    for key, value in tree.items():
        owner, _, name = f"{section}.{str(key).lstrip('+')}".rpartition(".")
        if isinstance(value, dict) and key != "workload":  # whose keys are the user's arguments
            value = _without_secrets(value, str(key))
        elif owner.split(".")[-1] == "env":
            value = secrets.hidden_data(name, value)
        shown[key] = value
    return shown


def _of_preset(name: str, value: Any) -> Overrides:
    """An entry of a preset's `overrides`. Text there is what would be typed after `key=`."""
    key = name.lstrip("+~")
    if name.startswith("~"):
        return (Override(key, None, "~"),)
    if not isinstance(value, str):
        return experiment.of_values({key: value}, file=None)
    adds = name.startswith("+") or key.startswith("workload.")  # the first tuned presets had no +
    return parse([f"{'++' if adds else ''}{key}={value}"])


def _refuse_empty(overrides: Overrides) -> None:
    for override in overrides:
        is_empty = override.value is not None and not override.text.strip()
        if is_empty and override.is_text and override.key.startswith(_NEVER_EMPTY):
            raise UsageError(
                f"{override.key} is empty",
                remedy="give it a value (is a shell variable not set?), or leave it out",
            )


def _given(overrides: Overrides) -> tuple[str, ...]:
    """A file's null sets nothing: a run's config.yaml has one for each key that was not set."""
    return tuple(o.key for o in overrides if not (o.filed and o.value == "null"))


def compose(overrides: Overrides, generation: str, memory_bytes: int | None) -> Config:
    _refuse_empty(overrides)
    if value_of(overrides, "model.pretrained") not in (None, "null"):
        # It replaces the model of a repeated run, as model= would.
        overrides = tuple(o for o in overrides if not (o.key == "model" and _is_written_out(o)))
    config = _compose(overrides, generation, memory_bytes)
    # A tuned preset may set other keys too. The command line still wins.
    preset = [
        override
        for option in config.xla.options.values()
        for name, value in option.overrides.items()
        for override in _of_preset(name, value)
    ]
    given = _given(merged(preset, overrides))
    if config.lora.rank and "train.learning_rate" not in given:
        preset += parse([f"train.learning_rate={config.lora.default_rate}"])
    as_typed = {override.key for override in overrides if not override.filed}
    if config.train.epochs and as_typed >= {"train.steps", "train.epochs"}:
        raise UsageError("train.steps and train.epochs both set the length", remedy="keep one")
    if "train.steps" in as_typed and config.train.epochs:  # the epochs came from a file
        overrides = merged(overrides, parse(["train.epochs=null"]))
        config = _compose(overrides, generation, memory_bytes)
    if preset:
        config = _compose(merged(preset, overrides), generation, memory_bytes)
    if value_of(overrides, "model") == PRETRAINED and config.model.pretrained is None:
        raise UsageError(
            f"model={PRETRAINED} does not say which model",
            remedy="give model.pretrained a Hugging Face id or a folder",
        )
    return replace(config, given=given, typed=tuple(o.key for o in overrides if not o.filed))


def _filed_tree(overrides: Overrides) -> dict[str, Any]:
    """What YAML files gave, as one nested config. Whole options go in first."""
    tree: dict[str, Any] = {}
    filed = [override.filed for override in overrides if override.filed and override.filed.keys]
    for entry in sorted(filed, key=lambda entry: len(entry.keys)):
        if entry.data == MISSING:  # which Hydra would merge as no change
            key = ".".join(entry.keys)
            raise UsageError(f"{entry.file or 'a preset'} leaves {key} open", remedy=f"give {key}=")
        node = tree
        for key in entry.keys[:-1]:
            node[key] = dict(node[key]) if isinstance(node.get(key), dict) else {}
            node = node[key]
        node[entry.keys[-1]] = entry.data
    return tree


def _through_hydra(words: list[str], filed: dict[str, Any]) -> dict[str, Any]:
    if folders := groups.user_dirs():
        words = [*words, preset_source.search_path(folders)]
    try:
        if filed:
            ConfigStore.instance().store("values", filed, group=_FILED, package="_global_")
            words = [*words, f"+{_FILED}=values"]
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            initialize_config_dir(str(groups.packaged_dir()), version_base="1.3"),
        ):
            composed = hydra_compose("config", [*words, *_UNUSED])
        unresolved: Any = OmegaConf.to_container(composed)
        preset_source.check_references(unresolved)
        plain: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except (
        HydraException,
        OmegaConfBaseException,
        yaml.YAMLError,
        ValueError,
        TypeError,
        RecursionError,
    ) as error:
        raise _explain(error) from None
    return plain


def _compose(overrides: Overrides, generation: str, memory_bytes: int | None) -> Config:
    words = list(_group_words(overrides, generation, memory_bytes))
    as_typed = [o for o in overrides if not o.filed and o.key not in groups.GROUPS]
    for key in ("hydra.run.dir", "hydra.sweep.dir"):  # Hydra would take them, to no effect
        if value_of(overrides, key) is not None:
            raise UsageError(f"jaxrig does not read {key}", remedy="set run_dir instead")
    words += [str(override) for override in as_typed if not override.is_text]
    plain = _through_hydra(words, _filed_tree(overrides))
    _check_formats(plain)
    config = typed.build(Config, _without_secrets(plain))
    for override in as_typed:
        if override.is_text:
            config = _with_text(config, override)
    return config
