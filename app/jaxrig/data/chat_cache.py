"""Conversations become tokens once. An entry of the cache has these files:

NAME.bin       each token as a uint32: twice its id, and one more if it counts in the loss
NAME.lengths   each conversation's number of tokens, as a uint32
NAME.hashes    a uint32 of each conversation's messages, which decides whether it is held out
NAME.json      the Entry
"""

import hashlib
import json
import time
from pathlib import Path
from typing import IO, TypedDict

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import cache, chats, tokenizer
from jaxrig.data.answers import Answers, Marked, Template, prints_date, sources
from jaxrig.util.errors import UsageError, say
from jaxrig.util.folders import stamps

FORMAT = 1
DTYPE = np.dtype("<u4")
MOST_CHARACTERS = 1 << 22  # of a conversation: a million tokens, and far more than any row takes
_SHOWN_CHARACTERS = 1200
NO_ANSWER = "conversations with no answer, which are left out"
FAR_TOO_LONG = f"conversations of over {MOST_CHARACTERS:,} characters, which are left out"


class Entry(TypedDict):
    format: int
    tokens: int
    conversations: int
    counted: int
    end_tokens: list[int]
    remarks: dict[str, int]
    example: str  # the first conversation, with what counts in «marks»


def _example(marked: Marked) -> str:
    text = marked.text
    for start, end in reversed(marked.spans):
        text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
    return text


def _hash(chat: chats.Chat) -> bytes:
    """The same in any file, place and form, and under any template."""
    content = json.dumps(chat.messages, sort_keys=True, default=str)
    return hashlib.sha256(content.encode()).digest()[: DTYPE.itemsize]


def _marked(chat: chats.Chat, config: Config, answers: Answers) -> Marked | None:
    """None, and a remark, for one that is left out."""
    if sum(len(str(message["content"])) for message in chat.messages) > MOST_CHARACTERS:
        answers.remarks[FAR_TOO_LONG] += 1
        return None
    everything = config.data.loss == "all"
    marked = Marked("", [])
    if chat.answers or (everything and chat.messages):
        marked = answers.mark(chat)
    if everything and marked.text:
        return marked._replace(spans=[(0, len(marked.text))])
    if not marked.spans:
        answers.remarks[NO_ANSWER] += 1
        return None
    return marked


def _write(
    kinds: dict[Path, str], config: Config, answers: Answers, files: list[IO[bytes]]
) -> Entry:
    tokens, lengths, hashes = files
    entry = Entry(
        format=FORMAT, tokens=0, conversations=0, counted=0, end_tokens=[], remarks={}, example=""
    )
    told = time.monotonic()
    for path, kind in kinds.items():
        for place, record in chats.read(path, kind, config.data.field):
            try:
                chat = chats.chat_of(record, config.data.field)
                marked = _marked(chat, config, answers)
            except UsageError as error:
                raise UsageError(f"{place()}: {error.cause}", **error.details) from None
            if marked is None:
                continue
            ids, counted = answers.encode(marked)
            tokens.write((2 * ids.astype(DTYPE) + counted).astype(DTYPE).data)
            lengths.write(np.array([len(ids)], DTYPE).data)
            hashes.write(_hash(chat))
            entry["tokens"] += len(ids)
            entry["counted"] += int(counted[1:].sum())
            entry["conversations"] += 1
            entry["example"] = entry["example"] or _example(marked)
            if time.monotonic() - told > cache.PROGRESS_SECONDS:
                told = time.monotonic()
                say(f"tokenizing {path}: {entry['conversations']:,} conversations")
    entry["end_tokens"], entry["remarks"] = sorted(answers.end_tokens), dict(answers.remarks)
    return entry


def tokenized(kinds: dict[Path, str], config: Config) -> tuple[Path, Entry]:
    if tokenizer.source(config) is None:
        raise UsageError(
            f"{next(iter(kinds))} holds conversations, which need a tokenizer and a chat template",
            remedy="set model.pretrained, or data.tokenizer",
        )
    texts, data = sources(config), config.data
    settings = [list(kinds.values()), data.field, data.loss == "all", tokenizer.digest(config)]
    if data.date and prints_date(texts):
        settings.append(data.date)
    path = cache.entry_path(["conversations", FORMAT, stamps(kinds), texts, settings])

    def sizes(entry: Entry) -> dict[str, int]:
        counts = {".bin": entry["tokens"], ".lengths": entry["conversations"]}
        if data.split != "end":  # a released checkpoint keeps its tokens, whose entry has none
            counts[".hashes"] = entry["conversations"]
        return {suffix: count * DTYPE.itemsize for suffix, count in counts.items()}

    def make() -> Entry:
        words = tokenizer.Subwords(tokenizer.files_by_name(config))
        tokenizer.check_vocabulary(config, words)
        answers = Answers(Template(texts, words.settings, data.date), words)
        with (
            cache.appearing_whole(path, kinds) as tokens,
            cache.appearing_whole(path.with_suffix(".lengths"), kinds) as lengths,
            cache.appearing_whole(path.with_suffix(".hashes"), kinds) as hashes,
        ):
            return _write(kinds, config, answers, [tokens, lengths, hashes])

    return path, cache.made_once(path, Entry, sizes, make)
