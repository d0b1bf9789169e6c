"""A conversation's text by its chat template, its tokens, and which of them are its answers.

An answer runs from after its generation prompt through its end token. Few templates say where that
is, and the text of the first turns need not be the start of the whole text: Qwen3's drops earlier
reasoning, and Mistral's moves the system prompt to the last question. So each answer is found in
the whole text itself, by rendering it once more with that answer replaced. What differs is the
answer's body. The generation prompt stands just before it, and the end token just after.
"""

import contextlib
import itertools
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from jaxrig.data.chats import ASSISTANT, Chat
from jaxrig.data.templates import Template
from jaxrig.data.tokenizer import Subwords
from jaxrig.util.errors import UsageError

_STAND_IN = "\ue000"  # a character for private use
_ANCHOR_CHARACTERS = 8  # of the text before an answer, where a template adds no generation prompt
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the answers, in characters


def _shared_start(one: str, other: str) -> int:
    if one.startswith(other):
        return len(other)
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[:middle] == other[:middle] else (low, middle - 1)
    return low


class Answers:
    def __init__(self, template: Template, words: Subwords) -> None:
        self.template, self.words, self._added = template, words, words.added()
        longest_first = sorted(filter(str.strip, self._added), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._reach = max(map(len, longest_first), default=0)
        self.end_tokens: set[int] = set()
        self.remarks: Counter[str] = Counter()  # what the user should know, and how often

    def _instead(self, chat: Chat, number: int, message: dict[str, Any]) -> str:
        messages = [*chat.messages[:number], message, *chat.messages[number + 1 :]]
        return self.template.render(messages, chat.variables)

    def _start(self, chat: Chat, number: int, text: str, floor: int, body: int) -> int:
        before = chat.messages[:number]
        try:
            prompted = self.template.render(before, chat.variables, prompt=True)
            if floor <= len(prompted) and text.startswith(prompted):
                return len(prompted)
            plain = self.template.render(before, chat.variables)
        except UsageError:  # the assistant speaks first, and the template has no prompt for that
            return body
        anchor = prompted[_shared_start(prompted, plain) :] or prompted[-_ANCHOR_CHARACTERS:]
        for length in range(len(anchor), 0, -1):  # a prompt may open a thought that this turn lacks
            found = text.rfind(anchor[:length], floor, body)
            if found >= 0:
                return found + length
        return body

    def _end(self, text: str, body_end: int) -> int:
        """The body may end inside the token, if its stand-in got another that ends alike."""
        for token in self._token.finditer(text, max(body_end - self._reach, 0)):
            if token.end() <= body_end:
                continue
            if text[body_end : token.start()].strip():
                break
            self.end_tokens.add(self._added[token[0]])
            return token.end()
        self.remarks["answers that the template ends with no token to stop at"] += 1
        return body_end

    def _note_what_is_lost(self, chat: Chat, text: str) -> None:
        """A template leaves out, in silence, the roles and the keys that it does not know."""
        for number, message in enumerate(chat.messages):
            role, content = message["role"], str(message["content"]).strip()
            changes = {}
            if role != ASSISTANT and content not in text:
                changes[f"{role} messages"] = message | {"content": _STAND_IN}
            if "tool_calls" in message:
                changes["tool calls"] = {"role": role, "content": message["content"]}
            for what, changed in changes.items():
                with contextlib.suppress(UsageError):
                    if self._instead(chat, number, changed) == text:
                        self.remarks[f"{what} that the template leaves out"] += 1

    def mark(self, chat: Chat) -> Marked:
        text, spans = self.template.render(chat.messages, chat.variables), [(0, 0)]
        self._note_what_is_lost(chat, text)
        for number in chat.answers:
            altered = self._instead(chat, number, {"role": ASSISTANT, "content": _STAND_IN})
            if altered == text:
                self.remarks["answers that the template leaves out"] += 1
                continue
            floor = spans[-1][1]
            body = max(_shared_start(text, altered), floor)
            body_end = max(len(text) - _shared_start(text[::-1], altered[::-1]), body)
            spans.append((self._start(chat, number, text, floor, body), self._end(text, body_end)))
        if _HALF_CHARACTER.search(text):
            self.remarks["conversations with half of a character, which became U+FFFD"] += 1
        return Marked(_HALF_CHARACTER.sub("\ufffd", text), spans[1:])

    def _tokens_before(self, text: str, cut: int, ids: np.ndarray) -> int:
        """A token that reaches over the cut is not among them."""
        (before,) = self.words.ids_of_each([text[:cut]])
        same = before[: len(ids)] == ids[: len(before)]
        return len(same) if same.all() else int(same.argmin())

    def encode(self, marked: Marked) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the whole text, and whether each is part of an answer."""
        text, cuts = marked.text, [cut for span in marked.spans for cut in span]
        parts = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        ids, *apart = self.words.ids_of_each([text, *parts])
        if np.array_equal(np.concatenate(apart), ids):
            edges = list(itertools.accumulate(map(len, apart[:-1])))
        else:
            edges = [self._tokens_before(text, cut, ids) for cut in cuts]
        counted = np.zeros(len(ids), bool)
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            counted[start:end] = True
        return ids, counted
