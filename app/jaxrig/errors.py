"""How jaxrig tells the user about a problem."""

import difflib
import sys
from collections.abc import Iterable


class UsageError(Exception):
    """Bad input or an unready host: exit 2, with the cause and the remedy and no traceback."""

    def __init__(self, cause: str, **details: str | None) -> None:
        """Each detail is a labelled line under the cause: `remedy=`, `set_by=`, `closest=`."""
        labelled = {f"{key.replace('_', ' ')}:": text for key, text in details.items() if text}
        width = max(map(len, labelled), default=0)
        lines = [f"  {label:<{width}} {text}" for label, text in labelled.items()]
        super().__init__("\n".join([cause, *lines]))


def closest(word: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1)
    return matches[0] if matches else None


def say(text: str) -> None:
    """Everything that is not a result goes to stderr."""
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")
