"""How jaxrig tells the user about a problem."""

import contextlib
import difflib
import re
import signal
import sys
from collections.abc import Iterable

# How the logs of XLA and Abseil open a line that aborts: `F0131 12:00:00.1 7 file.cc:9] `.
_FATAL_PREFIX = re.compile(r"F\d{4} .*?\] |\d{4}-\d\d-\d\d [\d:.]+: F .*?\] ")
# The last words of C++, LLVM, glibc and Rust.
_NATIVE_FAULT = re.compile(
    r"terminate called|what\(\):|LLVM ERROR|.*: Assertion `.* failed|\*\*\* .* detected \*\*\*"
    r"|\w+\(\): (invalid|corrupted|double)|double free|corrupted (size|double)"
    r"|thread .* panicked|memory allocation of"
)
_EXCEPTION = re.compile(r"[\w.]*(Error|error:)")
_CRASH = "Fatal Python error: "  # faulthandler's first line, for any deadly signal
_PYTHON_FRAME = re.compile(r'File "(?:.*/)?(.*)", line (\d+) in (.*)')
_STACK = re.compile(
    rf"{_PYTHON_FRAME.pattern}|@\s+(0x|\.\.\.)|Binary file |Extension modules: |\.\.\.$"
    r"|.* \(most recent call first\):|<no Python frame>|\*\*\* Check failure stack trace"
)
_REASON_CHARACTERS = 400
# All but tabs and line ends, and those that turn the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class UsageError(Exception):
    """Bad input or an unready host: exit 2, with the cause and the remedy and no traceback."""

    def __init__(self, cause: str, **details: str | None) -> None:
        """Each detail is a labelled line under the cause: `remedy=`, `set_by=`, `closest=`."""
        self.cause = cause
        self.details = {key: text for key, text in details.items() if text}
        self.remedy = self.details.get("remedy")
        labelled = {f"{key.replace('_', ' ')}:": text for key, text in details.items() if text}
        width = max(map(len, labelled), default=0)
        lines = [f"  {label:<{width}} {text}" for label, text in labelled.items()]
        super().__init__("\n".join([cause, *lines]))


def closest(word: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1)
    return matches[0] if matches else None


def of_signal(number: int) -> str:
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(number, f'signal {number}')}"


def _crash(said: list[str], report: list[str]) -> str:
    """Of a process that died with no reason given: the signal, the place, and its last line."""
    reason = report[0].partition(_CRASH)[2]
    if frame := next(filter(None, map(_PYTHON_FRAME.match, report)), None):
        reason += f" in {frame[3]} ({frame[1]}:{frame[2]})"
    return f"{reason}, after: {said[-1]}" if said else reason


def _reason(lines: list[str]) -> str:
    crash = max((i for i, line in enumerate(lines) if _CRASH in line), default=len(lines))
    said, report = [line for line in lines[:crash] if not _STACK.match(line)], lines[crash:]
    for line in reversed(said):
        if prefix := _FATAL_PREFIX.search(line):  # it may follow a progress bar on its line
            return line[prefix.end() :]
        if _NATIVE_FAULT.match(line):
            return line.removeprefix("what():").strip()
        if _EXCEPTION.match(line) and not report:  # a process that crashed had outlived it
            return line
    if report:
        return _crash(said, report)
    if said:
        return said[-1]
    return "its log ends in a stack trace" if lines else "no output"


def last_error(log: str) -> str:
    """The line of a log that best says what went wrong. After a crash, stacks follow that line."""
    return _reason([line.strip() for line in log.splitlines() if line.strip()])[:_REASON_CHARACTERS]


def printable(text: str) -> str:
    """Names come from files, folders and traces, and must not steer a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def tell(*lines: str) -> None:
    """A result in words, on stdout."""
    print(printable("\n".join(lines)), flush=True)


def say(text: str) -> None:
    """Everything that is not a result goes to stderr. A terminal that has gone is no error."""
    with contextlib.suppress(OSError, ValueError):
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")
