"""Make every flag one that the installed XLA accepts, or refuse it.

A flag is first put to XLA as it was typed. If XLA rejects that, it is asked about each thing the
user may have meant, and the first that it accepts is used. So no list of flags or types is kept.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from fractions import Fraction

from jaxrig.flags import installed
from jaxrig.flags.parse import word
from jaxrig.util.errors import UsageError
from jaxrig.util.versions import jaxlib_version

TRUE, FALSE = ("true", "1", "yes", "y", "on"), ("false", "0", "no", "n", "off")
_KINDS = ("all_gather", "reduce_scatter", "all_reduce")

# Old boolean -> the flags that replace it, which take on or off.
_SWITCHES = {
    "xla_gpu_enable_pipelined_collectives": [f"xla_gpu_pipeline_{kind}" for kind in _KINDS],
    **{f"xla_gpu_enable_pipelined_{kind}": [f"xla_gpu_pipeline_{kind}"] for kind in _KINDS},
}
# For an XLA that predates the new name.
OLDER_NAMES = {f"xla_gpu_pipeline_{kind}": f"xla_gpu_enable_pipelined_{kind}" for kind in _KINDS}

_GRAPH_LEVELS = ("xla_gpu_graph_level", "xla_gpu_cuda_graph_level")
_ASYNC = {
    "xla_gpu_enable_async_collectives": "ALLCOLLECTIVES",
    **{
        f"xla_gpu_enable_async_{kind}": kind.replace("_", "").upper()
        for kind in (*_KINDS, "all_to_all", "collective_permute", "collective_broadcast")
    },
}
_DISABLE_ASYNC = "xla_gpu_disable_async_collectives"

# Dropped, with a warning, when the installed XLA does not know them.
RETIRED = {
    **dict.fromkeys(_ASYNC, "collectives are asynchronous by default"),
    **dict.fromkeys(_GRAPH_LEVELS, "command buffers replaced it, and are on by default"),
    "xla_gpu_enable_triton_softmax_fusion": "XLA decides on that fusion itself",
    "xla_gpu_deterministic_reductions": "xla_gpu_deterministic_ops makes a run repeatable",
    **dict.fromkeys(
        (
            "xla_gpu_all_reduce_contiguous",
            "xla_gpu_enable_dot_strength_reduction",
            "xla_gpu_enable_llvm_module_compilation_parallelism",
            "xla_gpu_enable_address_computation_fusion",
            "xla_gpu_enable_cudnn_fmha",
            "xla_gpu_enable_custom_fusions",
            "xla_gpu_enable_nccl_per_stream_comms",
            "xla_gpu_enable_xla_runtime_executable",
            "xla_gpu_fused_attention_use_cudnn_rng",
            "xla_gpu_lhs_enable_gpu_async_tracker",
            "xla_gpu_simplify_all_fp_conversions",
        ),
        "it has no successor",
    ),
}


def _successors(name: str, value: str | None) -> dict[str, str] | None:
    said = "true" if value is None else value.lower()
    if name in _SWITCHES and said in TRUE + FALSE:
        return dict.fromkeys(_SWITCHES[name], "on" if said in TRUE else "off")
    if name in _GRAPH_LEVELS and said == "0":
        return {"xla_gpu_enable_command_buffer": ""}
    if name in _ASYNC and said in FALSE:
        return {_DISABLE_ASYNC: _ASYNC[name]}
    return None


def modernize(flags: Mapping[str, str | None]) -> tuple[dict[str, str | None], dict[str, str]]:
    """The flags under their newest names, and what each old name became."""
    modern: dict[str, str | None] = {}
    renamed = {}
    for name, value in flags.items():
        if (successors := _successors(name, value)) is None:
            modern[name] = value
            continue
        renamed[name] = " ".join(f"--{new}={setting}" for new, setting in successors.items())
        if _DISABLE_ASYNC in successors and modern.get(_DISABLE_ASYNC):
            # Several old switches become entries of this one list.
            successors[_DISABLE_ASYNC] = f"{modern[_DISABLE_ASYNC]},{successors[_DISABLE_ASYNC]}"
        for new, setting in successors.items():
            if len(successors) == 1 or new not in modern:  # a specific flag beats the umbrella
                modern[new] = setting
    return modern, renamed


_SIZE = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_UNITS = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_LONGEST_NUMBER = 40


class Source(StrEnum):
    """The kind of a setting's origin. Logic reads this; the origin's text is for people."""

    XLA_OPTION = "xla option"  # of the gpu or the xla group
    NCCL_OPTION = "nccl option"
    PRECISION = "precision"  # what the precision needs, whatever the xla option
    ENVIRONMENT = "environment"
    SCRIPT = "script"
    COMMAND_LINE = "command line"
    JAXRIG = "jaxrig"


@dataclass(frozen=True)
class Setting:
    value: str | None
    origin: str
    source: Source = Source.JAXRIG
    sized: bool = False  # its value was computed from a layer's size


def whole_number(text: str) -> int | None:
    """Of `1e9`, `1,000` or a size such as `256MiB`. Every unit is a power of 1024."""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    size = _SIZE.fullmatch(text)
    if size is None or len(text) > _LONGEST_NUMBER:
        return None
    amount, unit = Fraction(size[1].replace("_", "")), size[2]
    if unit:
        return int(amount * _UNITS[unit.lower()])
    return int(amount) if amount.denominator == 1 else None


def _repairs(value: str) -> list[str]:
    """What a rejected value plainly meant."""
    repairs = []
    if value.lower() in TRUE:
        repairs += ["true", "on"]
    if value.lower() in FALSE:
        repairs += ["false", "off"]
    if (number := whole_number(value)) is not None:
        repairs.append(str(number))
    return [*repairs, value.upper()]


def _spellings(name: str, value: str | None) -> list[tuple[str, str | None]]:
    """In order of preference: as typed, repaired, and under the name that an older XLA knows."""
    if value is None:
        return [(name, None)]
    values = dict.fromkeys([value, *_repairs(value)])
    spellings: list[tuple[str, str | None]] = [(name, candidate) for candidate in values]
    if name in OLDER_NAMES and value.lower() in TRUE + FALSE:
        boolean = "true" if value.lower() in TRUE else "false"
        spellings.append((OLDER_NAMES[name], boolean))
    return spellings


def _is_known(name: str) -> bool:
    probe = word(name, "0")  # any value: XLA tells an unknown flag from a bad value
    return installed.ask([probe])[probe] != installed.UNKNOWN


def _refusal(name: str, setting: Setting) -> UsageError:
    xla = f"XLA in jaxlib {jaxlib_version()}"
    if _is_known(name) or name in OLDER_NAMES.values():
        given = "no value" if setting.value is None else f"the value {setting.value!r}"
        return UsageError(
            f"{xla} does not accept {name} with {given}",
            set_by=setting.origin,
            remedy="correct the value (XLA's xla.proto lists them), or remove the flag",
        )
    if name.startswith(("xla_tpu_", "xla_jf_", "xla_sc_", "megascale_")):
        return UsageError(
            f"{name} is a TPU flag, which would abort {xla}",
            set_by=setting.origin,
            remedy="remove it",
        )
    names = installed.known_names()
    near = [prefix + name for prefix in ("xla_gpu_", "xla_") if prefix + name in names]
    near += difflib.get_close_matches(name.lower(), names, n=5)
    return UsageError(
        f"{xla} has no flag {name}",
        set_by=setting.origin,
        closest=next(filter(_is_known, near), None),
        remedy="correct the name, or remove the flag",
    )


def check(flags: Mapping[str, Setting]) -> tuple[dict[str, Setting], list[str]]:
    """The flags as the installed XLA spells them, and a note for each one repaired or dropped."""
    for name, setting in flags.items():
        if not re.fullmatch(r"\w+", name, re.ASCII) or "\0" in (setting.value or ""):
            raise UsageError(
                f"{name!r} is not a flag name", set_by=setting.origin, remedy="check its spelling"
            )
    answers = installed.ask(word(name, setting.value) for name, setting in flags.items())
    answers |= installed.ask(  # all in one child process
        word(*spelling)
        for name, setting in flags.items()
        if answers[word(name, setting.value)] != installed.ACCEPTED
        for spelling in _spellings(name, setting.value)
    )
    checked, notes = {}, []
    for name, setting in flags.items():
        spellings = _spellings(name, setting.value)
        accepted = next((s for s in spellings if answers.get(word(*s)) == installed.ACCEPTED), None)
        if accepted is None:
            if name not in RETIRED or _is_known(name):
                raise _refusal(name, setting)
            notes.append(
                f"dropped {name}, which XLA has retired: {RETIRED[name]} ({setting.origin})"
            )
            continue
        spelt, value = accepted
        if spelt == name and value != setting.value:
            notes.append(f"read {name}={setting.value} as {value} ({setting.origin})")
        if value is None or value.lower() in ("true", "false"):
            value = (value or "true").lower()
        checked[spelt] = replace(setting, value=value)
    return checked, notes
