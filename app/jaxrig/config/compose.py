"""Overrides and the detected hardware in, one typed Config out. Read it from the top.

Hydra is given three things: an option for each group, what YAML files gave for single keys, and the
other overrides as typed. Text (paths, flags, variables) is set afterwards, past Hydra's grammar.
A preset's `overrides` and what one key implies for another are known only from a composed config,
so each of the two, where there is any, has Hydra compose once more.
"""

import re
import warnings
from dataclasses import replace
from typing import Any

import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jaxrig.config import experiment, groups, secrets, typed, user_yaml
from jaxrig.config.overrides import (
    COLUMN_PREFIX,
    ENV_PREFIX,
    FLAG_PREFIX,
    Override,
    Overrides,
    merged,
    names_in,
    parse,
    value_of,
)
from jaxrig.config.schema import PRESET_FORMAT, Config, XlaConfig
from jaxrig.util.errors import UsageError, closest
from jaxrig.util.versions import UPGRADE

PRETRAINED = "pretrained"  # the model option that model.pretrained stands for
_FILED = "_filed"  # the group, in Hydra's store, that holds what YAML files gave
# Hydra composes a config for its own logging and help beside ours, which costs every launch time.
_UNUSED = [f"~hydra/{group}" for group in ("job_logging", "hydra_logging", "help", "hydra_help")]
_LORA_RATE = 2e-4  # ten times a full fine-tuning's, since B starts at zero
_UNKNOWN_MEMORY_BYTES = 8 * 2**30
# Left empty, as by a shell variable that is not set, these would train on or keep something else.
_NEVER_EMPTY = ("data.", "model.pretrained", "checkpoint.dir")


def compose(overrides: Overrides, generation: str, memory_bytes: int | None) -> Config:
    as_typed = tuple(override.key for override in overrides if not override.filed)
    plain = _plain(overrides, generation, memory_bytes)
    if preset := _of_presets(plain):
        overrides = merged(preset, overrides)  # the user's own still win
        plain = _plain(overrides, generation, memory_bytes)
    # A file's null sets nothing: a run's config.yaml has one for each key that was not set.
    given = tuple(o.key for o in overrides if not (o.filed and o.value == "null"))
    if implied := _implied(plain, given, as_typed):
        # They go first, so that `train={learning_rate:...}` is applied over them.
        overrides = merged(implied, merged(overrides, implied))
        plain = _plain(overrides, generation, memory_bytes)
    if value_of(overrides, "model") == PRETRAINED and not _value(plain, "model.pretrained"):
        raise UsageError(
            f"model={PRETRAINED} does not say which model",
            remedy="give model.pretrained a Hugging Face id or a folder",
        )
    return replace(typed.build(Config, plain), given=given, typed=as_typed)


def _plain(overrides: Overrides, generation: str, memory_bytes: int | None) -> dict[str, Any]:
    """The whole config as plain data, with stand-ins for its secrets."""
    for override in overrides:
        _check(override)
    if _names_pretrained(overrides):  # it replaces the model of a repeated run, as model= would
        overrides = tuple(o for o in overrides if not (o.key == "model" and _is_written_out(o)))
    as_typed = [o for o in overrides if not o.filed and o.key not in groups.GROUPS]
    words = _group_words(overrides, generation, memory_bytes)
    words += [str(override) for override in as_typed if not override.is_text]
    plain = _through_hydra(words, _filed_tree(overrides))
    for override in as_typed:
        if override.is_text:
            _set_text(plain, override)
    return _without_secrets(plain)


def _check(override: Override) -> None:
    if override.key in ("hydra.run.dir", "hydra.sweep.dir"):  # Hydra would take them, to no effect
        raise UsageError(f"jaxrig does not read {override.key}", remedy="set run_dir instead")
    if override.is_text and override.prefix == "~":
        raise UsageError(
            f"{override} cannot remove a setting", remedy="give it the value you want instead"
        )
    if override.is_text and override.key.startswith(_NEVER_EMPTY) and not override.text.strip():
        raise UsageError(
            f"{override.key} is empty",
            remedy="give it a value (is a shell variable not set?), or leave it out",
        )


def _names_pretrained(overrides: Overrides) -> bool:
    return value_of(overrides, "model.pretrained") not in (None, "null")


def _is_written_out(override: Override) -> bool:
    """Whether it holds a group's whole option, from a run's config.yaml."""
    return override.key in groups.GROUPS and bool(override.filed and override.filed.keys)


def chosen(overrides: Overrides, group: str) -> str:
    value = value_of(overrides, group)
    return groups.default_option(group) if value is None else value


def _group_words(overrides: Overrides, generation: str, memory_bytes: int | None) -> list[str]:
    choices = {group: chosen(overrides, group) for group in groups.GROUPS} | {"gpu": generation}
    choices["model"] = _model_option(overrides, generation, memory_bytes)
    written_out = {override.key for override in overrides if _is_written_out(override)}
    words = []
    for group, choice in choices.items():
        if group in written_out:
            words.append(f"~{group}")
            continue
        names = [choice]
        if group in (*groups.LAYERED, *groups.COMBINED):
            names = list(dict.fromkeys(names_in(choice)))
        for name in names:
            groups.check_option(group, name)
        if group in groups.LAYERED:
            words.append(f"~{group}")
            words += [f"+{group}@{group}.options.{_slot(name)}='{name}'" for name in names]
        elif group in groups.COMBINED:
            words.append(f"{group}={names}")
        else:
            words.append(f"{group}='{choice}'")
    return words


def _model_option(overrides: Overrides, generation: str, memory_bytes: int | None) -> str:
    choice = chosen(overrides, "model")
    if _names_pretrained(overrides):
        if choice not in ("auto", PRETRAINED):
            raise UsageError(
                f"model={choice} and model.pretrained both name a model",
                remedy="leave model= out: a pretrained model brings its own sizes",
            )
        return PRETRAINED
    if choice != "auto":
        return choice
    gib = 0 if generation == "cpu" else (memory_bytes or _UNKNOWN_MEMORY_BYTES) / 2**30
    floors = groups.packaged("model/auto")["floors"]
    return max((name for name in floors if floors[name] <= gib), key=floors.get)


def _slot(name: str) -> str:
    """An option's name as a config key."""
    return re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)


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
        words = [*words, user_yaml.search_path(folders)]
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
        user_yaml.check_references(unresolved)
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


def _unknown_key(key: str) -> UsageError:
    known = [*groups.GROUPS, *groups.keys()]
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


def _set_text(plain: dict[str, Any], override: Override) -> None:
    value: Any = override.text
    *sections, name = override.key.split(".")
    if override.key.startswith(ENV_PREFIX):
        sections, name = ["env"], override.key.removeprefix(ENV_PREFIX)
        value = secrets.hide(name, override.text)
    elif override.key.startswith(FLAG_PREFIX):
        sections, name = ["xla", "flags"], override.key.removeprefix(FLAG_PREFIX)
    elif override.value in ("null", ""):
        value = None
    elif override.key.startswith(COLUMN_PREFIX):
        value = [name for name in names_in(override.text) if name]
    node = plain
    for key in sections:
        if not isinstance(node.get(key), dict | None):
            return  # the schema refuses it
        node[key] = node.get(key) or {}
        node = node[key]
    node[name] = value


def _value(plain: dict[str, Any], key: str) -> Any:
    """Before the schema has seen it, a section may be anything."""
    section, _, name = key.partition(".")
    return plain[section].get(name) if isinstance(plain.get(section), dict) else None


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


def _of_presets(plain: dict[str, Any]) -> Overrides:
    """The other keys that the xla options set. Text there is what would be typed after `key=`."""
    _check_formats(_value(plain, "xla.options"))
    found: list[Override] = []
    for option in typed.build(XlaConfig, plain.get("xla"), "xla").options.values():
        for name, value in option.overrides.items():
            key = name.lstrip("+~")
            if name.startswith("~"):
                found.append(Override(key, None, "~"))
            elif isinstance(value, str):
                found += parse([f"++{key}={value}"])
            else:
                found += experiment.of_values({key: value}, file=None)
    return tuple(found)


def _check_formats(options: Any) -> None:
    """Ahead of the schema, which would only complain of a newer format's keys."""
    if not isinstance(options, dict):
        return
    for name, option in options.items():
        if isinstance(option, dict) and option.get("format", PRESET_FORMAT) != PRESET_FORMAT:
            raise UsageError(
                f"xla={name} has format {option['format']}, and this jaxrig reads {PRESET_FORMAT}",
                remedy=UPGRADE,
            )


def _implied(plain: dict[str, Any], given: tuple[str, ...], as_typed: tuple[str, ...]) -> Overrides:
    """What one key means for another."""
    words = []
    if _value(plain, "lora.rank") and "train.learning_rate" not in given:
        words.append(f"train.learning_rate={_LORA_RATE}")
    if _value(plain, "train.epochs") and "train.steps" in as_typed:
        if "train.epochs" in as_typed:
            raise UsageError("train.steps and train.epochs both set the length", remedy="keep one")
        words.append("train.epochs=null")  # they came from a file
    return parse(words)
