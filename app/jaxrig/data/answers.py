"""A conversation as texts in which its answers count, and their tokens.

The rule: all that an answer says is in the tokens that count, once, and nothing else counts. And
the answer is shown what came before it. Templates are written for using a model, so they break
that: they cut reasoning, move the system prompt, or have no place for a call. Each answer is
therefore checked in the whole text. One that fails there gets a text of its own, which ends with
it, as when the model gives it. If it fails there too, the data is refused.
"""

import contextlib
import itertools
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from jaxrig.data import marks
from jaxrig.data.chats import REASONING, Chat, with_reasoning
from jaxrig.data.frame import Frame
from jaxrig.data.marks import THINKS, THOUGHT, Marks
from jaxrig.data.spans import Messages, Span, Text
from jaxrig.data.templates import Refusal, Template
from jaxrig.data.tokenizer import Subwords
from jaxrig.util.errors import UsageError

MOST_CHARACTERS = 1 << 22  # of a conversation: a million tokens, and far more than any row takes
MOST_SECONDS = 30  # for one conversation
APART = "more sequences, for answers that the template would cut in the whole conversation"
_HIDDEN = "\ue001"  # stands for the end of a thought, where a template would cut there
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_REMEDIES = {
    marks.OF_REASONING: "put the reasoning into the answer's content, or remove it",
    marks.OF_CALL: "write the calls into the content, as the model is to spell them",
    marks.OF_TEXT: "join that text to a message that the template shows, or remove it",
}


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the answers, in characters


class _Lost(UsageError):
    """A piece of a message. With no `kind`, it is there, but not once and on its own."""

    def __init__(self, chat: Chat, number: int, kind: str | None) -> None:
        self.kind = kind
        what = f"message {number + 1} ({chat.messages[number]['role']})"
        cause, remedy = f"repeats {what}, or mixes it with others", "look at what it writes"
        if number == marks.TOOLS:
            cause = "leaves out the tools, so their tool calls would come from nowhere"
            remedy = "describe them in the system prompt, and remove `tools`"
        elif kind:
            cause, remedy = f"leaves out the {kind} of {what}", _REMEDIES[kind]
        super().__init__(
            f"the chat template {cause}", remedy=f"{remedy}; or give data.chat_template another"
        )


def _with_thought_inside(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    if REASONING in message:
        content = f"{THINKS}\n{message[REASONING].strip()}\n{THOUGHT}\n\n{content}"
    elif THINKS not in content:  # the generation prompt has opened it
        content = f"{THINKS}\n{content}"
    return with_reasoning(message, None) | {"content": content}


class _View:
    """Some messages through the template. `hides`: it does not see the last one's thought end."""

    def __init__(self, frame: Frame, chat: Chat, deadline: float, hides: bool = False) -> None:
        self._frame, self.chat, self._deadline, self._hides = frame, chat, deadline, hides
        self._text, self._marks = Text(chat.messages, self._render, frame.tokens), Marks(chat)
        self.text = self._text.text
        self._places = self._marks.places(self._render(self._marks.messages, marked=True))
        self._spans: dict[int, Span] = {}

    def _render(self, messages: Messages, prompt: bool = False, marked: bool = False) -> str:
        if self._frame.seconds() > self._deadline:
            raise UsageError(
                f"its template takes over {MOST_SECONDS} s for it, which is the limit",
                remedy="split the conversation, or give data.chat_template a simpler template",
            )
        variables = self._marks.variables if marked else self.chat.variables
        if not self._hides or len(messages) < len(self.chat.messages):
            return self._frame.render(messages, variables, prompt)
        *before, last = messages
        last = last | {"content": last["content"].replace(THOUGHT, _HIDDEN)}
        return self._frame.render([*before, last], variables, prompt).replace(_HIDDEN, THOUGHT)

    def span(self, number: int) -> Span:
        """Of an answer that is whole here. Raises _Lost or Refusal."""
        if number not in self._spans:
            if kind := self._marks.lost_of(self._places, number):
                raise _Lost(self.chat, number, kind)
            span = self._text.span(number)
            if span is None or self._marks.is_repeated(self._places, number):
                raise _Lost(self.chat, number, None)
            if kind := marks.unsaid(self.chat.messages[number], self.text[span.start : span.end]):
                raise _Lost(self.chat, number, kind)
            self._spans[number] = span
        return self._spans[number]

    def take(self, waiting: list[int]) -> list[Span]:
        """From the end of `waiting`, the answers that are right here."""
        spans: list[Span] = []
        with contextlib.suppress(_Lost, Refusal):
            while waiting and not self._marks.lost_before(self._places, waiting[-1]):
                span = self.span(waiting[-1])
                if span.end_token is None or (spans and span.end > spans[0].start):
                    break
                spans.insert(0, span)
                waiting.pop()
        return spans

    def prompt(self, number: int) -> str:
        """Some templates show the system prompt only where a question is the last message."""
        if not self._marks.lost_before(self._places, number):
            return self.text[: self.span(number).start]
        shown = self._marks.places(self._render(self._marks.messages[:number], True, marked=True))
        if lost := self._marks.lost_before(shown, number):
            raise _Lost(self.chat, *lost)
        return self._render(self.chat.messages[:number], True)


class Answers:
    def __init__(self, template: Template | None, words: Subwords) -> None:
        self.words, self._frame = words, Frame(template, words)
        self._knows_thoughts = bool(template and template.mentions(THOUGHT))
        self.end_tokens: set[int] = set()
        self.remarks: Counter[str] = Counter()  # what the user should know, and how often

    def _marked(self, text: str, spans: list[Span]) -> Marked:
        ends = {span.end_token for span in spans}
        self.end_tokens.update(map(self.words.tokenizer.token_to_id, ends))
        if _HALF_CHARACTER.search(text):
            self.remarks["conversations with half of a character, which became U+FFFD"] += 1
        return Marked(_HALF_CHARACTER.sub("\ufffd", text), [span[:2] for span in spans])

    def _joined(self, prompt: str, answer: str, end_token: str) -> Marked:
        text = prompt + answer.removesuffix(end_token) + end_token
        return self._marked(text, [Span(len(prompt), len(text), end_token)])

    def _with_its_thought(self, chat: Chat, deadline: float) -> _View:
        """In which the last message is whole. A template may know a thought only in the content,
        or cut it even there."""
        *before, answer = chat.messages
        inside = chat._replace(messages=[*before, _with_thought_inside(answer)])
        for each, hides in ((chat, False), (inside, False), (inside, True)):
            view = _View(self._frame, each, deadline, hides)
            try:
                span = view.span(len(before))
            except _Lost as lost:
                if lost.kind != marks.OF_REASONING or not self._knows_thoughts:
                    raise
                continue
            turn = view.text[: span.start].rstrip()[-len(THOUGHT) :] + view.text[span.start :]
            if each is chat or turn.count(THOUGHT) == 1:  # and none of the template's own
                return view
        raise _Lost(chat, len(before), marks.OF_REASONING)

    def _ending_with_last(self, chat: Chat, waiting: list[int], deadline: float) -> Marked:
        cut = chat._replace(messages=chat.messages[: waiting[-1] + 1])
        view = self._with_its_thought(cut, deadline)
        span = view.span(waiting[-1])
        if spans := view.take(waiting):
            return self._marked(view.text, spans)
        said = view.text[span.start : span.end]
        return self._joined(view.prompt(waiting.pop()), said, span.end_token or self._frame.eos)

    def mark(self, chat: Chat) -> list[Marked]:
        """Each answer counts in just one of them. Empty if they would be too long."""
        frame, waiting = self._frame, list(chat.answers)
        deadline = frame.seconds() + MOST_SECONDS
        chat = chat._replace(messages=list(map(frame.without_end, chat.messages)))
        if (prompt := frame.own_prompt(chat)) is not None:
            return [self._joined(prompt, chat.messages[-1]["content"], frame.end)]
        frame.refuse_if_framed(chat.messages)
        if not waiting:
            return [self._marked(frame.render(chat.messages, chat.variables, False), [])]
        texts: list[Marked] = []
        if waiting[-1] + 1 < len(chat.messages):
            with contextlib.suppress(Refusal):  # it may be of what follows the last answer
                view = _View(frame, chat, deadline)
                texts = [self._marked(view.text, spans)] if (spans := view.take(waiting)) else []
        while waiting:
            texts.insert(0, self._ending_with_last(chat, waiting, deadline))
            if sum(len(each.text) for each in texts) > MOST_CHARACTERS:
                return []
        if len(texts) > 1:
            self.remarks[APART] += len(texts) - 1
        return texts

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
