"""The layers of settings that a config stands for, in order of precedence."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrig.config import secrets
from jaxrig.config.arms import holds
from jaxrig.config.layout import axis_sizes
from jaxrig.config.schema import Config, Option
from jaxrig.config.sizing import Sizing
from jaxrig.flags.check import Source
from jaxrig.flags.environment import COMMAND_LINE, Layer, user_layer
from jaxrig.hardware.inventory import Shape

Sizes = Callable[[], tuple[Mapping[str, int], str]]  # the sizes by name, and what they rest on


def rule_facts(config: Config, shape: Shape, sizing: Sizing) -> dict[str, Any]:
    """What the `when` of a rule can ask about."""
    return {
        "platform": "cpu" if config.gpu.name == "cpu" else "gpu",
        "generation": config.gpu.name,
        "hosts": "one" if shape.hosts == 1 else "many",
        "devices": "one" if shape.devices == 1 else "many",
        "nvlink": shape.nvlink,
        "precision": config.precision.name,
        "matmul": config.precision.matmuls,
        "workload": sizing.kind,
        **sizing.facts(config, shape.memory_bytes),
        **{axis: size > 1 for axis, size in axis_sizes(config.parallel).items()},
    }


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
        layers.append(Layer(f"{origin}, sized for {basis}", sized, source=source))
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
