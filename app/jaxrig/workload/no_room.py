"""A save that finds no room, as one message.

Orbax logs such a fault from each of its threads, and every write that was under way then fails
again when it reports to an event loop that has gone: dozens of tracebacks for one full disk.
"""

import logging
import re
import sys
from pathlib import Path
from typing import Any

from jaxrig.rank.channel import Fatal

_REASON = re.compile("No space left on device|Disk quota exceeded|File too large")


def reason(error: BaseException | None) -> str | None:
    """TensorStore gives the system's error only as text."""
    found = _REASON.search(str(error))
    return found[0] if found else None


def message(error: BaseException, step: int, folder: Path, whole: int) -> Fatal:
    kept = f"step {whole} is whole" if whole else "no step is saved"
    return Fatal(
        f"there is no room to save step {step} in {folder} ({reason(error)}); {kept}",
        remedy="free space for checkpoint.keep + 1 steps, lower checkpoint.keep, or move the "
        "folder to another disk; the same command then goes on",
    )


def _is_news(record: logging.LogRecord) -> bool:
    return not (_REASON.search(record.getMessage()) or reason((record.exc_info or [None] * 2)[1]))


def keep_quiet() -> None:
    logging.getLogger("absl").addFilter(_is_news)
    report = sys.unraisablehook

    def unless_an_echo(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = unless_an_echo
