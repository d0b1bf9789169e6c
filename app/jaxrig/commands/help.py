"""`--help`: the commands, and for each one its options, its groups and its config keys."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jaxrig.config import groups
from jaxrig.config.groups import keys, summary

_WIDTH, _NAME_WIDTH = 100, 36
_SCRIPT = "[-- script.py args | -- -m module args]"


@dataclass(frozen=True)
class Command:
    purpose: str
    options: tuple[str, ...]  # "--" where it takes a script
    sections: tuple[str, ...]  # of the config, as far as the command reads it


# What every command reads that settles a whole job.
_JOB = (
    "run_dir",
    "profile",
    *groups.GROUPS,
    "env",
    "train",
    "lora",
    "data",
    "launch",
    "checkpoint",
)
_CONFIG = ("--config-name", "--config-path", "--cfg", "--package")
_OF_ARMS = ("--json", *_CONFIG, "--multirun", "--")
COMMANDS = {
    "run": Command(
        "train the workload, or run a script", (*_CONFIG, "--multirun", "--"), (*_JOB, "generate")
    ),
    "env": Command(
        "show what a run would use, and why",
        ("--json", "--export", *_CONFIG, "--"),
        (*_JOB, "target"),
    ),
    "doctor": Command("check that this host is ready", _CONFIG, (*_JOB, "target")),
    "plan": Command("compile for GPUs that need not be present", _OF_ARMS, ("target", *_JOB)),
    "bench": Command("compare settings by running them", _OF_ARMS, ("bench", *_JOB)),
    "tune": Command(
        "search for settings, and write the winner as a preset",
        _OF_ARMS,
        ("tune", "bench", "target", *_JOB),
    ),
    "explain": Command("show where the time went, in a run folder or a trace", ("--json",), ()),
    "export": Command(
        "write a checkpoint as a Hugging Face folder", _CONFIG, ("export", "checkpoint", "env")
    ),
    "generate": Command(
        "answer a prompt, from checkpoint.dir or model.pretrained",
        _CONFIG,
        ("generate", "precision", "env"),
    ),
}
_OPTIONS = {
    "--json": ("--json", "print the result as JSON"),
    "--export": ("--export", "print export lines for a shell"),
    "--config-name": ("--config-name, -cn FILE", "an experiment file, or a run's config.yaml"),
    "--config-path": ("--config-path, -cp, -cd FOLDER", "where that file is, and more options"),
    "--cfg": ("--cfg, -c job", "print the composed config, and do nothing else"),
    "--package": ("--package, -p KEY", "with --cfg: only this part"),
    "--multirun": ("--multirun, -m", "one run for each combination of key=a,b; else one arm"),
}
_OVERRIDES = """\
overrides: xla=pipelined  xla=[pipelined,cublas]  model=llama2_7b  train.steps=500
           ++xla.flags.<flag>=<value>  ++env.<NAME>=<value>  xla=none,pipelined (a sweep)
           JAXRIG_ARGS holds more of them; the command line wins.
"""
USAGE = (
    f"usage: jaxrig [command] [options] [overrides] {_SCRIPT}\n\n"
    + "".join(f"  {name:<9} {command.purpose}\n" for name, command in COMMANDS.items())
    + "\nThe default is run. `jaxrig COMMAND --help` lists its options, groups and keys.\n\n"
    + _OVERRIDES
)


def _rows(title: str, rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    yield f"\n{title}"
    indent = " " * (_NAME_WIDTH + 3)
    for name, meaning in rows:
        lines = textwrap.wrap(meaning, _WIDTH - len(indent), break_on_hyphens=False)
        beside = lines.pop(0) if lines and len(name) <= _NAME_WIDTH else ""
        yield f"  {name:<{_NAME_WIDTH}} {beside}".rstrip()
        yield from (indent + line for line in lines)


def _group_options(group: str) -> Iterator[tuple[str, str]]:
    if group == "gpu":
        yield "auto", "What NVML finds."
    for root in (groups.packaged_dir(), *groups.user_dirs()):
        for option in groups.options(group, root):
            yield option, summary(root / group / f"{option}.yaml")


def of_command(name: str) -> str:
    command = COMMANDS[name]
    takes = "[overrides]" if command.sections else "PATH"
    script = f" {_SCRIPT}" if "--" in command.options else ""
    lines = [f"usage: jaxrig {name} [options] {takes}{script}", f"\nTo {command.purpose}."]
    lines += _rows("options:", (_OPTIONS[option] for option in command.options if option != "--"))
    for group in groups.GROUPS:
        if group in command.sections:
            title = f"{group}= (default: {groups.default_option(group)})"
            lines += _rows(title, _group_options(group))
    rows = [
        (key.name if key.default is None else f"{key.name}={key.default}", key.meaning)
        for section in command.sections
        for key in keys().values()
        if key.name.partition(".")[0] == section
    ]
    if rows:
        lines += _rows("keys and defaults (an option may change one, and sets the rest):", rows)
        lines.append(f"\n{_OVERRIDES}".rstrip())
    return "\n".join(lines)
