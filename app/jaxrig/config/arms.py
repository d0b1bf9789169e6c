"""From overrides to the arms of a comparison.

An arm is one complete set of overrides, named by those in which it differs from the other arms.
The control is the arm that the others are measured against. For `bench` it has `xla=none`:

    bench model=tiny                 no arm is asked for: those of conf/bench.yaml run
    bench model=tiny xla=o1          one setting on trial: xla=none, and xla=o1
    bench precision=bf16,fp32        a sweep: each value, with xla=none
    bench xla=o1,pgle                a sweep that lacks the control, which is added
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxrig.config import groups, secrets
from jaxrig.config import overrides as words
from jaxrig.config.compose import chosen
from jaxrig.config.overrides import ENV_PREFIX, FLAG_PREFIX, Override, Overrides, without_baked
from jaxrig.util.errors import UsageError, closest


def holds(when: Mapping[str, Any], known: Mapping[str, Any], origin: str) -> bool:
    unknown = sorted(when.keys() - known.keys())
    if unknown:
        raise UsageError(
            f"a rule of {origin} asks about {unknown[0]!r}",
            closest=closest(unknown[0], known),
            remedy=f"use one of {', '.join(known)}",
        )
    return all(
        known[fact] in (wanted if isinstance(wanted, list) else [wanted])
        for fact, wanted in when.items()
    )


CONTROL = Override("xla", "none")
OWN_FLAGS = "XLA_FLAGS"  # the name of the arm that has the user's own
_OTHER_SETTINGS = ("nccl", "precision", "launch.mode", "rewrite")


@dataclass(frozen=True)
class Arm:
    name: str
    overrides: Overrides
    own_flags: bool = False  # whether the user's XLA_FLAGS apply

    def environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        seen = dict(environ)
        if not self.own_flags:
            seen.pop("XLA_FLAGS", None)
        return seen


def _name(overrides: Sequence[Override]) -> str:
    return " ".join(f"{override.key}={override.text}" for override in overrides)


def _named_by(keys: Collection[str], overrides: Overrides) -> Arm:
    return Arm(_name([override for override in overrides if override.key in keys]), overrides)


def _swept_keys(overrides: Overrides) -> set[str]:
    return {override.key for override in words.swept(overrides)}


def _grid(overrides: Overrides, naming_keys: Collection[str]) -> list[Arm]:
    return [_named_by(naming_keys, combination) for combination in words.grid(overrides)]


def _with_own_flags(arms: list[Arm], environ: Mapping[str, str]) -> list[Arm]:
    """The user's XLA_FLAGS stay out of every arm but one of their own."""
    if without_baked(environ).get("XLA_FLAGS", "").strip():
        return [*arms, Arm(OWN_FLAGS, arms[0].overrides, own_flags=True)]
    return arms


def _numbered(arms: list[Arm]) -> list[Arm]:
    """An arm may be given twice, to see the noise. The second is then `name #2`."""
    seen = Counter[str]()
    distinct = []
    for arm in arms:
        seen[arm.name] += 1
        if seen[arm.name] > 1:
            arm = replace(arm, name=f"{arm.name} #{seen[arm.name]}")
        distinct.append(arm)
    return distinct


def _on_trial(overrides: Overrides) -> list[Override]:
    """Without a sweep, what the user wants compared. The rest sets the stage for both arms.

    XLA's flags come first: in `xla=o1 precision=fp32`, both arms run in fp32. A config file only
    sets the stage, and so does a secret, without which the control could not run.
    """
    typed = [o for o in overrides if not o.filed and not secrets.is_hidden(o.value)]
    flags = [o for o in typed if o.key == "xla" or o.key.startswith(FLAG_PREFIX)]
    if flags and flags != [CONTROL]:
        return flags
    if flags:  # the control's own flags ask for the standard arms, unless a rewrite is on trial
        return [o for o in typed if o.key == "rewrite"]
    return [o for o in typed if o.key in _OTHER_SETTINGS or o.key.startswith(ENV_PREFIX)]


def _with_and_without(overrides: Overrides, settings: list[Override]) -> list[Arm]:
    stage = [override for override in words.single(overrides) if override not in settings]
    control = words.merged(stage, [CONTROL])
    return [Arm(_name([CONTROL]), control), Arm(_name(settings), words.merged(control, settings))]


def _sweep(overrides: Overrides) -> list[Arm]:
    """Every combination. The control has xla=none, and the first value of each other sweep."""
    naming_keys, xla = _swept_keys(overrides), words.value_of(overrides, "xla")
    if xla is None:
        overrides = (CONTROL, *overrides)
    elif xla != CONTROL.value:
        naming_keys.add("xla")
    arms = _grid(overrides, naming_keys)
    control = _named_by(naming_keys, words.merged(arms[0].overrides, [CONTROL]))
    if control in arms:
        arms.remove(control)
    return [control, *arms]


def standard(
    listing: str, base: Overrides, facts: Mapping[str, Any]
) -> tuple[list[Arm], dict[str, str]]:
    """The arms of a packaged list that can matter here, and why the others cannot."""
    listed = groups.packaged(listing)
    facts = {"large_matmuls": False, **facts}  # only a caller that knows the model can tell
    arms, left_out = [], {}
    fixed_by_user = {override.key for override in base if not override.filed} - {"xla"}
    options = ",".join(words.names_in(chosen(base, "xla")))
    for entry in listed["arms"]:
        own = words.parse(entry["set"].format(xla=options).split())
        needs = [listed["needs"][name] for name in entry["needs"]]
        unmet = [need for need in needs if not holds(need["when"], facts, listing)]
        if unmet:
            if reason := unmet[0]["else"]:
                left_out[_name(own)] = reason
        elif not any(override.key in fixed_by_user for override in own):
            arms.append(Arm(_name(own), words.merged(base, own)))
    return arms, left_out


def for_plan(overrides: Overrides, environ: Mapping[str, str]) -> list[Arm]:
    if naming_keys := _swept_keys(overrides):
        arms = _grid(overrides, naming_keys)
    else:
        arms = [Arm(f"xla={chosen(overrides, 'xla')}", words.single(overrides))]
    return _numbered(_with_own_flags(arms, environ))


def for_bench(
    overrides: Overrides, environ: Mapping[str, str], facts: Mapping[str, Any]
) -> tuple[list[Arm], dict[str, str]]:
    """The control first. Also the standard arms that were left out, each with the reason."""
    left_out: dict[str, str] = {}
    if words.swept(overrides):
        arms = _sweep(overrides)
    elif settings := _on_trial(overrides):
        arms = _with_and_without(overrides, settings)
    else:
        control = Arm(_name([CONTROL]), words.merged(words.single(overrides), [CONTROL]))
        others, left_out = standard("bench", control.overrides, facts)
        arms = [control, *others]
    return _numbered(_with_own_flags(arms, environ)), left_out


def for_tune(overrides: Overrides, facts: Mapping[str, Any]) -> tuple[list[Arm], dict[str, str]]:
    """What a run would use comes first. Sweeps, if there are any, replace the packaged list."""
    sweeps = words.swept(overrides)
    base = words.single(tuple(override for override in overrides if override not in sweeps))
    left_out: dict[str, str] = {}
    if sweeps:
        others = _grid(overrides, _swept_keys(overrides))
    else:
        others, left_out = standard("tune", base, facts)
    arms = _numbered([Arm("default", base), *others])
    return [replace(arm, own_flags=True) for arm in arms], left_out
