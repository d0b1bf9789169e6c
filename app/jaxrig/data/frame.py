"""What a template puts around messages, as found by trying it, and texts that need none of that."""

import contextlib
import itertools
import json
import re
import time
from functools import cached_property
from typing import Any

from jaxrig.data import tokenizer
from jaxrig.data.chats import ASSISTANT, Chat
from jaxrig.data.spans import Messages, Tokens
from jaxrig.data.templates import Refusal, Template
from jaxrig.data.tokenizer import Subwords
from jaxrig.util.errors import UsageError

_ASKED, _ANSWERED = "Zq", "Qz"  # no template has these of its own
_OTHERS_OPENING = re.compile(
    r"(<s>\s*)?(\[INST\]|<start_of_turn>|<\uff5cUser\uff5c>"
    r"|<\|(im_start|begin_of_text|start_header_id|system|user)\|>)"
)


def _with_calls_as(message: dict[str, Any], as_text: bool, empty: str | None) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if as_text:
            text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
            function = function | {"arguments": text}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls, "content": message["content"] or empty}


class Frame:
    def __init__(self, template: Template | None, words: Subwords) -> None:
        self.template, self.tokens = template, Tokens(words.added())
        self._start, self._end_of_text = words.spelled(words.start), words.spelled([words.end])
        stated = tokenizer.content(words.settings.get("eos_token"))
        self.eos = stated if self.tokens.pattern.fullmatch(str(stated)) else self._end_of_text
        turn = self._tried({"role": ASSISTANT, "content": _ANSWERED})
        end = self.tokens.after(turn, turn.rfind(_ANSWERED) + len(_ANSWERED))
        self.end = end[0] if end else self.eos  # of an answer
        self._own = [each for each in self.tokens.pattern.findall(turn) if "think" not in each]
        self._prompted = self._tried(prompt=True)
        self._ending = self._prompted.rpartition(_ASKED)[2].strip()  # of a prompt

    def _tried(self, *messages: dict[str, Any], prompt: bool = False) -> str:
        if self.template:
            with contextlib.suppress(Refusal):
                question = {"role": "user", "content": _ASKED}
                return self.template.render([question, *messages], {}, prompt)
        return ""

    @cached_property
    def _form_of_calls(self) -> tuple[bool, str | None]:
        """Whether the template takes arguments as text, and what it takes for no content."""
        function = {"name": "f", "arguments": {_ANSWERED: 1}}
        call = {"type": "function", "id": "a" * 9, "function": function}
        message = {"role": ASSISTANT, "content": "", "tool_calls": [call]}
        for empty, as_text in itertools.product(("", None), (False, True)):
            text = self._tried(_with_calls_as(message, as_text, empty))
            is_misspelt = (
                f'\\"{_ANSWERED}' in text or f"'{_ANSWERED}" in text
            )  # twice, or as Python
            if _ANSWERED in text and not is_misspelt:
                return as_text, empty
        return False, ""

    def seconds(self) -> float:
        """Of the processor, so that a busy host meets no limit sooner."""
        return time.thread_time() + (self.template.seconds if self.template else 0)

    def render(self, messages: Messages, variables: dict[str, Any], prompt: bool) -> str:
        assert self.template
        if any("tool_calls" in message for message in messages):
            messages = [_with_calls_as(message, *self._form_of_calls) for message in messages]
        return self.template.render(messages, variables, prompt)

    def without_end(self, message: dict[str, Any]) -> dict[str, Any]:
        """An answer that spells out its end token would get a second one."""
        if message["role"] != ASSISTANT:
            return message
        text, ends = message["content"], (self.end, self.eos, self._end_of_text)
        while end := next(filter(text.rstrip().endswith, ends), None):
            text = text.rstrip().removesuffix(end)
        return message | {"content": text}

    def own_prompt(self, chat: Chat) -> str | None:
        """Of a pair of texts, if the model has no template or the pair has been through it."""
        if self.template is None and chat.joint is None:
            raise UsageError(
                "it is a conversation, and the model has no chat template",
                remedy="use the model's instruct version, or give data.chat_template a Jinja file",
            )
        if chat.joint is None:
            return None
        prompt = "\n\n".join(message["content"] for message in chat.messages[:-1])
        if self.template is None:
            return self._start + prompt.removeprefix(self._start) + chat.joint
        if len(chat.messages) > 2 or not (self._ending and prompt.rstrip().endswith(self._ending)):
            return None
        start = self._start if self._prompted.startswith(self._start) else ""
        return start + prompt.removeprefix(start)

    def refuse_if_framed(self, messages: Messages) -> None:
        """A token that a text only mentions is no frame."""
        for number, message in enumerate(messages, 1):
            text = str(message["content"]).strip()
            found = [each for each in self._own if text.startswith(each) or text.endswith(each)]
            if opening := _OTHERS_OPENING.match(text):
                found = [opening[0]]
            elif self.end in self._ending and self._ending in text:
                found = [self.end]
            if found:
                raise UsageError(
                    f"message {number} has {found[0]}, as text does that has been through a chat "
                    "template already, and would be framed twice",
                    remedy="give the messages without it, or the templated text as a document",
                )
