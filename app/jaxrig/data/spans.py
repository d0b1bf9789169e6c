"""Where an answer stands in a conversation's text: from after its prompt through its end token.

Few templates say where that is, and the text of the first turns need not be the start of the whole
text: Qwen3's drops earlier reasoning, and Mistral's moves the tools to the last question. So an
answer is found by rendering the text once more with that answer replaced. What differs is its
body. The generation prompt stands just before that, and the end token just after.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxrig.data.chats import ASSISTANT
from jaxrig.data.templates import Refusal

_STAND_IN = "\ue000"  # a character for private use
_OPEN_TAG = re.compile("<[^<>]*$")  # <think> and <tool_call> begin alike
_ANCHOR_CHARACTERS = 8  # of the text before an answer, where a template adds no generation prompt
Messages = list[dict[str, Any]]
Render = Callable[[Messages, bool], str]  # and whether with a generation prompt


class Span(NamedTuple):
    start: int
    end: int
    end_token: str | None


def _shared_start(one: str, other: str) -> int:
    if one.startswith(other):
        return len(other)
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[:middle] == other[:middle] else (low, middle - 1)
    return low


def _shared_end(text: str, other: str) -> int:
    """Where it begins in `text`."""
    return len(text) - _shared_start(text[::-1], other[::-1])


class Tokens:
    """The added ones, as they stand in a text."""

    def __init__(self, added: Iterable[str]) -> None:
        longest_first = sorted(filter(str.strip, added), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._reach = max(map(len, longest_first), default=0)

    def after(self, text: str, place: int) -> re.Match[str] | None:
        """`place` may be inside it, if the stand-in got another that ends alike."""
        for token in self.pattern.finditer(text, max(place - self._reach, 0)):
            if token.end() > place:
                return None if text[place : token.start()].strip() else token
        return None


class Text:
    """Of some messages."""

    def __init__(self, messages: Messages, render: Render, tokens: Tokens) -> None:
        self._messages, self._render, self._tokens = messages, render, tokens
        self.text = render(messages, False)

    def _instead(self, number: int, message: dict[str, Any]) -> str:
        return self._render(
            [*self._messages[:number], message, *self._messages[number + 1 :]], False
        )

    def _floor(self, number: int) -> int:
        """Where the message before this one ends."""
        if not number:
            return 0
        before = self._messages[number - 1]
        altered = self._instead(number - 1, before | {"content": f"{before['content']}{_STAND_IN}"})
        return 0 if altered == self.text else _shared_start(self.text, altered)

    def _ceiling(self, number: int) -> int:
        """Where the message after this one begins."""
        if number + 1 == len(self._messages):
            return len(self.text)
        after = self._messages[number + 1]
        altered = self._instead(number + 1, after | {"content": f"{_STAND_IN}{after['content']}"})
        return len(self.text) if altered == self.text else _shared_end(self.text, altered)

    def _start(self, number: int, body: int) -> int:
        before = self._messages[:number]
        try:
            prompted = self._render(before, True)
            if self.text.startswith(prompted):
                return len(prompted)
            plain = self._render(before, False)
        except Refusal:  # the assistant speaks first, and the template has no prompt for that
            return body
        anchor = prompted[_shared_start(prompted, plain) :] or prompted[-_ANCHOR_CHARACTERS:]
        floor = self._floor(number)
        for length in range(len(anchor), 0, -1):  # a prompt may open a thought that this turn lacks
            found = self.text.rfind(anchor[:length], floor, body)
            if found >= 0:
                shared = anchor[: _shared_start(self.text[found:], anchor)]
                return found + len(shared if shared == anchor else _OPEN_TAG.sub("", shared))
        return body if body >= floor else len(self.text)

    def span(self, number: int) -> Span | None:
        """None if it cannot be told from the other messages. Raises Refusal."""
        altered = self._instead(number, {"role": ASSISTANT, "content": _STAND_IN})
        body = _shared_start(self.text, altered)
        start, end = self._start(number, body), max(_shared_end(self.text, altered), body)
        token = self._tokens.after(self.text, end)
        end = token.end() if token else end
        has_calls = "tool_calls" in self._messages[number]  # their results may change with them
        if start >= end or (has_calls and end > self._ceiling(number)):
            return None
        return Span(start, end, token[0] if token else None)
