"""Arguments in, one command called, errors to exit codes."""

import contextlib
import os
import pkgutil
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxrig.cluster.peers import HostLost
from jaxrig.commands.help import COMMANDS, USAGE, of_command
from jaxrig.commands.invocation import Invocation
from jaxrig.config import secrets
from jaxrig.config.overrides import check_sweeps, merged, parse, with_paths_swept
from jaxrig.rank import script
from jaxrig.util.errors import UsageError, closest, say, warn
from jaxrig.util.versions import VERSION

# Hydra's other spellings. Its --config-dir adds a folder and its --config-path replaces one; here
# jaxrig's own files always lie underneath, so the two are the same.
_SPELLINGS = {
    "-cn": "--config-name",
    "-cp": "--config-path",
    "-cd": "--config-path",
    "--config-dir": "--config-path",
    "-c": "--cfg",
    "-p": "--package",
    "-m": "--multirun",
}
_TAKE_A_VALUE = ("--config-name", "--config-path", "--cfg", "--package")
_NOT_ON_THE_SAME_GPUS = ("plan", "export", "generate", "doctor")  # as the run of their config.yaml
# Prose, in which no quote, comma or bracket means anything. It is kept from the overrides' grammar.
_PROSE = ("generate.prompt=", "generate.system=")
# With which SageMaker starts an image. It names no command, so that JAXRIG_ARGS can.
_SAGEMAKERS_WORD = "train"
_HELP = ("-h", "--help", "help")


@dataclass
class _Words:
    """A command line, or JAXRIG_ARGS, in its parts."""

    command: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # overrides, or the path of `explain`
    script: list[str] | None = None


def _split(argv: Sequence[str]) -> _Words:
    words, rest = _Words(), iter(argv)
    for word in rest:
        if word == "--":
            words.script = list(rest)
        elif word.startswith("-"):
            name, equals, value = word.partition("=")
            name = _SPELLINGS.get(name, name)
            if name in _TAKE_A_VALUE:
                value = value if equals else next(rest, "")
                if not value or value.startswith("-"):
                    example = "job" if name == "--cfg" else "NAME"
                    raise UsageError(f"{name} needs a value", remedy=f"write {name} {example}")
                words.options[name] = value
            elif word != "--resolve":  # --cfg always resolves
                words.options[name + equals + value] = ""
        elif word.isalpha() and words.command is None and not words.others:
            if word not in COMMANDS:
                raise UsageError(
                    f"there is no command {word}",
                    closest=closest(word, COMMANDS),
                    remedy=f"use one of {', '.join(COMMANDS)}",
                )
            words.command = word
        else:
            words.others.append(word)
    return words


def _with_standing(own: _Words, standing: str) -> _Words:
    """The command line over the text of JAXRIG_ARGS."""
    try:
        under = _split(shlex.split(standing))
    except ValueError as error:
        raise UsageError(f"cannot read JAXRIG_ARGS: {error}", remedy="check its quotes") from None
    command = own.command or under.command or "run"
    if own.command == "explain":  # which has no overrides
        return own
    takes = COMMANDS[command].options
    # JAXRIG_ARGS outlives one command, so what only another one takes is no mistake.
    others_take = {option for each in COMMANDS.values() for option in each.options} - set(takes)
    options = {name: value for name, value in under.options.items() if name not in others_take}
    after = under.script if own.script is None and "--" in takes else own.script
    return _Words(command, options | own.options, under.others + own.others, after)


def _check_options(command: str, words: _Words) -> None:
    takes, options = COMMANDS[command].options, words.options
    if words.script is not None and "--" not in takes:
        raise UsageError(f"jaxrig {command} takes no script", remedy=f"see jaxrig {command} --help")
    for option in options:
        if option not in takes:
            shown = secrets.masked_words([option])[0]
            flag = f"write ++xla.flags.{shown.lstrip('-')}" if "xla_" in option else None
            raise UsageError(
                f"jaxrig {command} takes no {shown}",
                closest=closest(option, takes),
                remedy=flag or f"overrides have no dashes (key=value); see jaxrig {command} --help",
            )
    if options.get("--cfg", "job") not in ("job", "all"):
        raise UsageError(f"jaxrig has no --cfg {options['--cfg']}", remedy="write --cfg job")
    if "--package" in options and "--cfg" not in options:
        raise UsageError("--package chooses a part of what --cfg prints", remedy="add --cfg job")


def _with_experiment(invocation: Invocation, name: str | None, folder: str | None) -> Invocation:
    """With what the file of --config-name holds, under the command line."""
    from jaxrig.config import experiment  # which imports Hydra

    found = experiment.load(name, folder)
    filed, after = found.overrides, invocation.script
    if found.run_dir and invocation.command in _NOT_ON_THE_SAME_GPUS:
        filed = tuple(override for override in filed if override.key != "gpu")
    if found.script and not after and "--" in COMMANDS[invocation.command].options:
        if any(map(secrets.is_hidden, found.script)):
            raise UsageError(
                "the secret among the arguments of that run's script was not kept",
                remedy=f"give them again: -- {shlex.join(found.script)}",
            )
        after = script.command(found.script)
    overrides = merged(filed, invocation.overrides)
    return replace(invocation, overrides=overrides, script=after, repeats=found.run_dir)


def interpret(argv: Sequence[str], standing: str = "") -> Invocation:
    """`standing` is the text of JAXRIG_ARGS, which the command line overrides."""
    if argv and argv[0] == _SAGEMAKERS_WORD:
        argv = argv[1:]
    words = _with_standing(_split(argv), standing)
    command, options, after, path = words.command or "run", words.options, words.script, None
    _check_options(command, words)
    if command == "explain":
        if len(words.others) != 1:
            raise UsageError(
                f"jaxrig explain takes one path, and got {len(words.others)}",
                remedy="name a run folder or a trace: jaxrig explain PATH",
            )
        path = words.others.pop()
    prose = [word for word in words.others if word.lstrip("+").startswith(_PROSE)]
    overrides = parse(word for word in words.others if word not in prose)
    if "--multirun" in options:
        overrides = with_paths_swept(overrides)
    check_sweeps(overrides)
    invocation = Invocation(
        command=command,
        overrides=overrides,
        script=() if after is None else script.command(tuple(after)),
        json="--json" in options,
        export="--export" in options,
        path=path,
        multirun="--multirun" in options,
        show_config="--cfg" in options,
        package=options.get("--package"),
        texts=dict(word.lstrip("+").split("=", 1) for word in prose),
    )
    name, folder = options.get("--config-name"), options.get("--config-path")
    return _with_experiment(invocation, name, folder) if name or folder else invocation


def _handler(invocation: Invocation) -> str:
    """By name, so that a command imports only what it needs."""
    if invocation.show_config:
        return "show_config:main"
    if invocation.multirun and invocation.command == "run":  # the others sweep without being asked
        return "multirun:main"
    if invocation.command == "tune":
        return "bench:tune"
    return f"{invocation.command}:main"


def _call(argv: Sequence[str]) -> int:
    own = argv[: argv.index("--")] if "--" in argv else argv
    if any(word in _HELP for word in own):
        command = next((word for word in own if word in COMMANDS), None)
        print(of_command(command) if command else USAGE.rstrip(), flush=True)
        return 0
    if "--version" in own:
        print(f"jaxrig {VERSION}")
        return 0
    invocation = interpret(argv, os.environ.get("JAXRIG_ARGS", ""))
    if invocation.repeats and invocation.command == "run" and not invocation.show_config:
        from jaxrig.commands.repeat import differences

        for note in differences(invocation, Path(invocation.repeats)):
            warn(note)
    return pkgutil.resolve_name(f"jaxrig.commands.{_handler(invocation)}")(invocation)


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one does not wait
    raise _Terminated


@contextlib.contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """It unwinds as Ctrl-C does, which ends children and removes unfinished files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with _cleaning_up_on_sigterm():
            return _call(sys.argv[1:] if argv is None else list(argv))
    except UsageError as error:
        say(f"error: {error}")
        return 2
    except HostLost as error:
        say(f"error: {error}")
        return error.code
    except KeyboardInterrupt as stop:
        say("stopped")
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        say(f"error: {error}\n  remedy: check that folder's owner and free space, or set run_dir")
        return 1
