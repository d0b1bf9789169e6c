"""The layers of settings that a config stands for, merged into the environment of the ranks."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxrig.config import secrets
from jaxrig.config.arms import holds
from jaxrig.config.overrides import without_baked
from jaxrig.config.schema import Config, Option
from jaxrig.flags import installed, variables
from jaxrig.flags.check import OLDER_NAMES, Setting, Source, check, modernize
from jaxrig.flags.parse import lost_entries, parse, render
from jaxrig.util.errors import UsageError

USER_ENVIRONMENT = "your environment"
COMMAND_LINE = "the command line"
MEMORY_FRACTION = variables.MEMORY_FRACTION
_OLD_MEMORY_FRACTION = variables.OLD_MEMORY_FRACTION
# A scheduler's. They are no settings, for hosts to agree on or a repeated run to compare.
_PLACE_IN_JOB = ("JAX_PROCESS_ID", "JAX_NUM_PROCESSES", "JAX_COORDINATOR_")


@dataclass(frozen=True)
class Layer:
    origin: str
    flags: Mapping[str, str | None] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)  # XLA_FLAGS here counts as flags
    source: Source = Source.XLA_OPTION
    sized: bool = False


@dataclass(frozen=True)
class Environment:
    """Secrets are stand-ins here, in all but what `applied_to` returns."""

    flags: dict[str, Setting]
    variables: dict[str, Setting]
    notes: tuple[str, ...] = ()

    @property
    def flag_values(self) -> dict[str, str]:
        return {name: setting.value or "" for name, setting in self.flags.items()}

    @property
    def variable_values(self) -> dict[str, str]:
        return {name: setting.value or "" for name, setting in self.variables.items()}

    def values(self) -> dict[str, str]:
        return {"XLA_FLAGS": render(self.flag_values)} | self.variable_values

    def origins(self) -> dict[str, str]:
        """Of each flag and each variable."""
        flags = ", ".join(dict.fromkeys(setting.origin for setting in self.flags.values()))
        settings = self.flags | self.variables
        return {"XLA_FLAGS": flags or "XLA's defaults"} | {
            name: setting.origin for name, setting in settings.items()
        }

    def for_preset(self) -> dict[str, dict[str, str]]:
        """The `flags` and `env` of a preset that gives these settings again."""
        flags = {n: s.value or "" for n, s in self.flags.items() if s.source != Source.PRECISION}
        chosen = (Source.XLA_OPTION, Source.COMMAND_LINE)
        env = {n: s.value or "" for n, s in self.variables.items() if s.source in chosen}
        return {"flags": flags, "env": env}

    def applied_to(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The whole environment of a child process."""
        inherited = without_baked(environ)
        inherited.pop(_OLD_MEMORY_FRACTION, None)
        return inherited | secrets.revealed(self.values())


def user_layer(environ: Mapping[str, str], also: Iterable[str]) -> Layer:
    """The user's own variables that matter to a run, and any others named in `also`."""
    names = set(also)
    own = without_baked(environ)
    matter = [name for name in own if name.startswith(variables.CHECKED) or name in names]
    env = {name: own[name] for name in matter if not name.startswith(_PLACE_IN_JOB)}
    return Layer(USER_ENVIRONMENT, env=env, source=Source.ENVIRONMENT)


def _layer_flags(layer: Layer, notes: list[str]) -> dict[str, Setting]:
    origin, flags = layer.origin, {}
    if "XLA_FLAGS" in layer.env:
        origin = origin if layer.flags else f"XLA_FLAGS in {origin}"
        parsed = parse(layer.env["XLA_FLAGS"], origin)
        flags = parsed.flags
        notes += [f"{note} ({origin})" for note in parsed.notes]
    named = {name.lstrip("-"): value for name, value in layer.flags.items()}
    modern, renamed = modernize(flags | named)
    for old, new in renamed.items():
        # On an XLA that has only the old name, there is nothing to tell.
        if old not in OLDER_NAMES.values() or installed.ask([new])[new] == installed.ACCEPTED:
            notes.append(f"{old} is an old name; it now reads {new} ({origin})")
    return {
        name: Setting(value, origin, layer.source, layer.sized) for name, value in modern.items()
    }


def _layer_variables(layer: Layer, notes: list[str]) -> dict[str, Setting]:
    env = {n: secrets.hide(n, value) for n, value in layer.env.items() if n != "XLA_FLAGS"}
    if _OLD_MEMORY_FRACTION in env:  # JAX raises when both are set
        env.setdefault(MEMORY_FRACTION, env[_OLD_MEMORY_FRACTION])
        del env[_OLD_MEMORY_FRACTION]
        notes.append(
            f"{_OLD_MEMORY_FRACTION} is deprecated; using "
            f"{MEMORY_FRACTION}={env[MEMORY_FRACTION]} ({layer.origin})"
        )
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
            raise UsageError(
                f"{name!r} is not the name of an environment variable",
                set_by=layer.origin,
                remedy="use letters, digits and underscores",
            )
    return {name: Setting(value, layer.origin, layer.source) for name, value in env.items()}


def own_memory_fraction(env: Mapping[str, str], environ: Mapping[str, str]) -> float | None:
    """The share of a GPU that the user gives JAX, by `++env.` or in their environment."""
    for layer in (Layer(COMMAND_LINE, env=env), user_layer(environ, also=())):
        setting = _layer_variables(layer, []).get(MEMORY_FRACTION)
        if setting and setting.value:
            return variables.fraction(setting)
    return None


def _replaced_lists(lower: Mapping[str, Setting], upper: Mapping[str, Setting]) -> Iterator[str]:
    for name, setting in upper.items():
        if name in lower and (lost := lost_entries(name, lower[name].value, setting.value)):
            yield (
                f"{name}={setting.value} ({setting.origin}) drops {lost} ({lower[name].origin}); "
                "list that too to keep it"
            )


def merge(layers: Iterable[Layer]) -> Environment:
    """Later layers win. The result has been checked, its flags against the installed XLA."""
    flags: dict[str, Setting] = {}
    env: dict[str, Setting] = {}
    notes: list[str] = []
    unknown_secrets = {}
    for layer in layers:
        layer_flags = _layer_flags(layer, notes)
        notes += _replaced_lists(flags, layer_flags)
        flags |= layer_flags
        for name, setting in _layer_variables(layer, notes).items():
            if secrets.reveal(name, setting.value or "") is None:
                unknown_secrets[name] = setting.origin
            else:
                env[name] = setting
    notes += [
        f"{name} is a secret, whose value was not kept: set it in your environment ({origin})"
        for name, origin in unknown_secrets.items()
        if name not in env
    ]
    flags, flag_notes = check(flags)
    env, variable_notes = variables.check(env)
    return Environment(flags, env, (*notes, *flag_notes, *variable_notes))


Sizes = Callable[[], tuple[Mapping[str, int], str]]  # the sizes by name, and what they rest on


def _text(value: Any) -> str:
    """A YAML value as XLA and the environment take it."""
    if isinstance(value, list):
        return ",".join(map(_text, value))
    if isinstance(value, float) and value.is_integer():  # YAML reads 1e9 as a float
        return str(int(value))
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)


def _layers(
    origin: str, source: Source, flags: Mapping[str, Any], env: Mapping[str, Any], sizes: Sizes
) -> list[Layer]:
    """One layer, and a second for the flags whose value names a size (`layer_..._bytes`)."""
    texts = {name: _text(value) for name, value in flags.items()}
    layers = [Layer(origin, texts, {name: _text(value) for name, value in env.items()}, source)]
    if any(value.startswith("layer_") for value in texts.values()):
        known, basis = sizes()
        sized = {name: str(known[value]) for name, value in texts.items() if value in known}
        layers.append(Layer(f"{origin}, sized for {basis}", sized, source=source, sized=True))
    return layers


def _option_layers(
    group: str, options: Mapping[str, Option], known: Mapping[str, Any], sizes: Sizes
) -> Iterator[Layer]:
    source = Source.XLA_OPTION if group == "xla" else Source.NCCL_OPTION
    for name, option in options.items():
        origin = f"{group}={name}"
        yield from _layers(origin, source, option.flags, option.env, sizes)
        for rule in option.rules.values():
            if holds(rule.when, known, origin):
                because = f"{origin} ({rule.why})" if rule.why else origin
                yield from _layers(because, source, rule.flags, rule.env, sizes)


def layers(
    config: Config, known: Mapping[str, Any], sizes: Sizes, environ: Mapping[str, str]
) -> list[Layer]:
    """Lowest first: gpu, xla, nccl, precision, the user's environment, the command line."""
    presets = []
    if all(option.gpu_tuning for option in config.xla.options.values()):
        presets += _layers(
            f"gpu={config.gpu.name}", Source.XLA_OPTION, config.gpu.flags, config.gpu.env, sizes
        )
    presets += _option_layers("xla", config.xla.options, known, sizes)
    presets += _option_layers("nccl", config.nccl.options, known, sizes)
    if config.gpu.name != "cpu" and config.precision.flags:
        origin = f"precision={config.precision.matmuls}"
        presets += _layers(origin, Source.PRECISION, config.precision.flags, {}, sizes)
    named = [name for layer in presets for name in layer.env]
    # A secret that a config file or a pasted command has only as <hidden> is in the environment.
    named += [name for name, value in config.env.items() if secrets.is_hidden(value)]
    user = user_layer(environ, also=named)
    return [
        *presets,
        user,
        *_layers(COMMAND_LINE, Source.COMMAND_LINE, config.xla.flags, config.env, sizes),
    ]
