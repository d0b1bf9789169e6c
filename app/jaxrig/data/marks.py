"""What a message says, piece by piece, and the same with a mark on each piece.

A template leaves out, in silence, whatever it has no place for. The marks that are missing from its
text name those pieces, however short they are.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from jaxrig.data.chats import ASSISTANT, REASONING, Chat, with_reasoning

THINKS, THOUGHT = "<think>", "</think>"
TOOLS = -1  # in place of a message's number
_TAGS = re.compile("(</?think>)")
_MARK = re.compile(r"Zq(\d+)qZ")
Edit = Callable[[str, str], str]  # from a piece and its kind, to what stands for it
Places = dict[int, list[int]]  # by mark
OF_REASONING, OF_TEXT, OF_CALL = "reasoning", "text", "tool calls"


def _content(content: Any, edit: Edit) -> Any:
    if isinstance(content, dict):  # a tool's result
        return content | {edit("", OF_TEXT): 0}
    parts = _TAGS.split(content)
    thought_ends = len(parts) - parts[::-1].index(THOUGHT) if THOUGHT in parts else 0
    for index, part in enumerate(parts):
        if part.strip() and part not in (THINKS, THOUGHT):
            parts[index] = edit(part, OF_REASONING if index < thought_ends else OF_TEXT)
    return "".join(parts)


def edited(message: dict[str, Any], edit: Edit) -> dict[str, Any]:
    changed = message | {"content": _content(message["content"], edit)}
    if REASONING in message:
        changed = with_reasoning(changed, edit(message[REASONING], OF_REASONING))
    if "tool_calls" in message:
        changed["tool_calls"] = [
            call
            | {"function": call["function"] | {"name": edit(call["function"]["name"], OF_CALL)}}
            for call in message["tool_calls"]
        ]
    return changed


def _words(value: Any) -> Iterator[str]:
    """The keys, texts and whole numbers in it. A template may spell the others in its own way."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for each in value:
            yield from _words(each)
    elif type(value) in (str, int):
        yield str(value)


def _tight(text: str) -> str:
    return "".join(text.split())


def unsaid(message: dict[str, Any], text: str) -> str | None:
    """The kind of a piece that the text lacks. It may have other spaces, or JSON's escapes."""
    pieces: list[tuple[str, str]] = []

    def note(piece: str, kind: str) -> str:
        pieces.append((piece, kind))
        return piece

    for call in edited(message, note).get("tool_calls", ()):
        pieces += [(word, OF_CALL) for word in _words(call["function"]["arguments"])]
    for piece, kind in pieces:
        if piece.strip() in text:
            continue
        escaped = (json.dumps(piece, ensure_ascii=False), json.dumps(piece), repr(piece))
        if not any(_tight(each) in _tight(text) for each in (piece, *(x[1:-1] for x in escaped))):
            return kind
    return None


class Marks:
    """Of one conversation's messages and tools."""

    def __init__(self, chat: Chat) -> None:
        self._pieces: list[tuple[int, str]] = []  # each mark's message, and its kind
        self.variables = chat.variables
        if tools := chat.variables.get("tools"):
            last = tools[-1]
            described = last.get("function", last) if isinstance(last, dict) else None
            if isinstance(described, dict) and "name" in described:
                named = described | {"name": self._marking(TOOLS)(str(described["name"]), OF_TEXT)}
                last = last | {"function": named} if "function" in last else named
                self.variables = chat.variables | {"tools": [*tools[:-1], last]}
        self.messages = [edited(each, self._marking(n)) for n, each in enumerate(chat.messages)]

    def _marking(self, number: int) -> Edit:
        def mark(piece: str, kind: str) -> str:
            self._pieces.append((number, kind))
            return f"{piece.rstrip()}Zq{len(self._pieces) - 1}qZ"

        return mark

    def places(self, text: str) -> Places:
        """Where each mark stands in the text of these messages."""
        found: Places = {}
        for mark in _MARK.finditer(text):
            found.setdefault(int(mark[1]), []).append(mark.start())
        return found

    def _of(self, number: int) -> list[tuple[int, str]]:
        return [(mark, kind) for mark, (n, kind) in enumerate(self._pieces) if n == number]

    def lost_of(self, places: Places, answer: int) -> str | None:
        """The kind of a piece of its own that is missing."""
        return next((kind for mark, kind in self._of(answer) if mark not in places), None)

    def is_repeated(self, places: Places, answer: int) -> bool:
        """A call's name may rightly stand again, at its result."""
        return any(len(places[mark]) > 1 for mark, kind in self._of(answer) if kind != OF_CALL)

    def lost_before(self, places: Places, answer: int) -> tuple[int, str] | None:
        """The message and the kind of a piece that the answer is not shown.

        The reasoning of earlier answers may go, as it does when the model is used. So may their
        text beside a call, which some templates take for reasoning.
        """
        own = (places[mark][0] for mark, _ in self._of(answer) if mark in places)
        start = min(own, default=math.inf)
        for mark, (number, kind) in enumerate(self._pieces):
            if number >= answer:
                break
            message = {} if number == TOOLS else self.messages[number]
            may_go = kind == OF_REASONING or (kind == OF_TEXT and "tool_calls" in message)
            is_shown = mark in places and places[mark][0] < start
            if not (is_shown or (may_go and message["role"] == ASSISTANT)):
                return number, kind
        return None
