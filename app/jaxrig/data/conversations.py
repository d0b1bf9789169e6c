"""Conversations for training and validation, packed whole into rows. Needs no JAX.

The rows are a fixed function of the conversations' lengths, so all ranks make the same ones, and a
place in the data is still a count of rows. Each epoch reads them in a new order.

A conversation is held out if the hash of its messages is high. So its place in the file does not
matter, adding others does not move it to the other side, and its copies are on its own side.

They become tokens once, as an entry of the cache:

NAME.bin       each token as a uint32: twice its id, and one more if it counts in the loss
NAME.lengths   each conversation's number of tokens, as a uint32
NAME.hashes    a uint32 of each conversation's messages, which decides whether it is held out
NAME.json      the Entry
"""

import hashlib
import json
import math
import textwrap
import time
from pathlib import Path
from typing import IO, TypedDict

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import cache, chats, forms, tokenizer
from jaxrig.data.answers import MOST_CHARACTERS, Answers, Marked
from jaxrig.data.batch import ORDERS, Batch, pack, packed_row
from jaxrig.data.records import READERS
from jaxrig.data.shards import Shard
from jaxrig.data.stream import Stream
from jaxrig.data.templates import Template, prints_date, sources
from jaxrig.util.errors import UsageError, say
from jaxrig.util.folders import stamps

FORMAT = 2
DTYPE = np.dtype("<u4")
_SHOWN_CHARACTERS, _MOST_UNUSED = 1200, 20
NO_ANSWER = "conversations with no answer, which are left out"
FAR_TOO_LONG = f"conversations of over {MOST_CHARACTERS:,} characters, which are left out"
_HASHES = 2**32
_TOO_LONG = "conversations longer than a row, which are left out"
_refused: dict[Path, UsageError] = {}  # by entry: a launcher asks twice, and a refusal may be slow


class Entry(TypedDict):
    format: int
    tokens: int
    conversations: int
    counted: int
    end_tokens: list[int]
    added_tokens: list[int]  # those that occur
    remarks: dict[str, int]
    unused: list[str]  # fields of the records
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


def _marked(chat: chats.Chat, config: Config, answers: Answers) -> list[Marked]:
    """Its texts: none, and a remark, for one that is left out."""
    everything = config.data.loss == "all"
    roles = {message["role"] for message in chat.messages}
    if not (chat.answers or (everything and roles and chats.ASSISTANT not in roles)):
        answers.remarks[NO_ANSWER] += 1
        return []
    size = len(json.dumps([chat.messages, chat.variables], ensure_ascii=False, default=str))
    texts = answers.mark(chat) if size <= MOST_CHARACTERS else []
    if not texts:
        answers.remarks[FAR_TOO_LONG] += 1
    if everything and len(texts) > 1:
        raise UsageError(
            "its template cuts earlier answers, so they need sequences of their own, and with "
            "data.loss=all the questions would count several times",
            remedy="leave data.loss out",
        )
    return [each._replace(spans=[(0, len(each.text))]) for each in texts] if everything else texts


def _write(
    kinds: dict[Path, str], config: Config, answers: Answers, files: list[IO[bytes]]
) -> Entry:
    tokens, lengths, hashes = files
    entry = Entry(
        format=FORMAT,
        tokens=0,
        conversations=0,
        counted=0,
        end_tokens=[],
        added_tokens=[],
        remarks={},
        unused=[],
        example="",
    )
    occurs = np.zeros(answers.words.size, bool)
    told = time.monotonic()
    for path, kind in kinds.items():
        for place, record in forms.read(path, kind, config.data):
            try:
                chat = forms.chat_of(record, config.data)
                texts = _marked(chat, config, answers)
            except RecursionError:
                raise UsageError(f"{place()} is nested too deep", remedy="flatten it") from None
            except UsageError as error:
                raise UsageError(f"{place()}: {error.cause}", **error.details) from None
            entry["unused"] = list(dict.fromkeys([*entry["unused"], *chat.unused]))[:_MOST_UNUSED]
            for marked in texts:
                ids, counted = answers.encode(marked)
                occurs[ids] = True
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
    entry["added_tokens"] = sorted(each for each in answers.words.added().values() if occurs[each])
    return entry


def _tokenized(kinds: dict[Path, str], config: Config) -> tuple[Path, Entry]:
    if tokenizer.source(config) is None:
        raise UsageError(
            f"{next(iter(kinds))} holds conversations, which need a tokenizer",
            remedy="set model.pretrained, or data.tokenizer",
        )
    texts, data = sources(config), config.data
    settings = [
        list(kinds.values()),
        data.field,
        data.columns,
        data.loss == "all",
        tokenizer.digest(config),
    ]
    if data.date and prints_date(texts):
        settings.append(data.date)
    path = cache.entry_path(["conversations", FORMAT, stamps(kinds), texts, settings])

    def sizes(entry: Entry) -> dict[str, int]:
        counts = dict.fromkeys([".lengths", ".hashes"], entry["conversations"])
        counts[".bin"] = entry["tokens"]
        return {suffix: count * DTYPE.itemsize for suffix, count in counts.items()}

    def make() -> Entry:
        words = tokenizer.Subwords(tokenizer.files_by_name(config))
        tokenizer.check_vocabulary(config, words)
        answers = Answers(Template(texts, words.settings, data.date) if texts else None, words)
        with (
            cache.appearing_whole(path, kinds) as tokens,
            cache.appearing_whole(path.with_suffix(".lengths"), kinds) as lengths,
            cache.appearing_whole(path.with_suffix(".hashes"), kinds) as hashes,
        ):
            try:
                return _write(kinds, config, answers, [tokens, lengths, hashes])
            except UsageError as error:
                _refused[path] = error
                raise

    if path in _refused:
        raise _refused[path]
    return path, cache.made_once(path, Entry, sizes, make)


class Chats(Stream):
    """Its values are those of the cache: twice an id, and one more where that counts."""

    def __init__(self, config: Config, key: str = "data.path") -> None:
        super().__init__(config, key)
        self.lengths = np.fromfile(self._path.with_suffix(".lengths"), DTYPE)
        self.ends = np.cumsum(self.lengths, dtype=np.int64)
        self.fits = (self.lengths > 1) & (self.lengths <= config.train.seq_len + 1)
        self._too_long = int(np.count_nonzero(self.lengths > config.train.seq_len + 1))

    def _shards(self) -> list[Shard]:
        self.found.leave_out(
            "not conversations", lambda path: self.found.kinds[path] not in READERS
        )
        self._path, self.stored = _tokenized(self.found.kinds, self.config)
        return [Shard(self._path, DTYPE, 0, self.stored["tokens"])]

    def _check_ids(self, ids: np.ndarray, shard: Shard, start: int) -> None:
        super()._check_ids(ids >> 1, shard, start)

    def end_tokens(self) -> list[int]:
        return self.stored["end_tokens"]

    def conversation(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and whether each counts."""
        length = int(self.lengths[number])
        values = self.read(int(self.ends[number]) - length, length)
        return values >> 1, values & 1

    def hashes(self) -> np.ndarray:
        return np.fromfile(self._path.with_suffix(".hashes"), DTYPE).astype(np.int64)

    def unusable(self) -> dict[str, int]:
        """How many conversations are left out, by the reason."""
        remarks = self.stored["remarks"]
        return {
            "too_long": self._too_long + remarks.get(FAR_TOO_LONG, 0),
            "no_answer": remarks.get(NO_ANSWER, 0) + int((self.lengths <= 1).sum()),
        }

    @property
    def total(self) -> int:
        """The conversations in the files, usable or not."""
        return int(self.fits.sum()) + sum(self.unusable().values())

    def _remarks(self) -> list[str]:
        remarks = [f"{what}: {count:,}" for what, count in self.stored["remarks"].items()]
        if self._too_long:
            enough = int(self.lengths.max()) // 2 * 2
            remarks.append(
                f"{_TOO_LONG}: {self._too_long:,}; train.seq_len={enough} takes them all"
            )
        return remarks

    def refuse_if_many_are_left_out(self) -> None:
        unusable, most = self.unusable(), self.config.data.most_left_out
        left_out = sum(unusable.values())
        if left_out <= most * self.total:
            return
        mend = "give each an assistant's answer that is to be learnt"
        if unusable["too_long"] > unusable["no_answer"]:
            mend = "raise train.seq_len, or shorten them"
        raise UsageError(
            f"{left_out:,} of the {self.total:,} conversations of {self.key}={self.pattern} would "
            f"be left out, which is over {most:.0%}",
            found="; ".join(self._remarks()),
            remedy=f"{mend}; to train without them, set "
            f"data.most_left_out={math.ceil(100 * left_out / self.total) / 100:g}",
        )

    def refuse_if_empty(self) -> None:
        if not self.fits.any():
            raise UsageError(
                f"{self.key}={self.pattern} has no conversation to use",
                found="; ".join(self._remarks()),
                remedy="give conversations with an assistant's answer, or raise train.seq_len",
            )

    def report(self) -> str:
        used = int(self.fits.sum())
        amount = f"{int(self.lengths[self.fits].sum()):,} tokens of {used:,} conversations"
        if used < self.total:
            amount += f" ({self.total - used:,} more are left out)"
        share = self.stored["counted"] / self.tokens
        lines = [
            f"{self.key}: {amount}; {share:.0%} of them count in the loss",
            *self._file_lines(self.found.kinds),
            *(f"  {remark}" for remark in self._remarks()),
        ]
        if unused := self.stored["unused"]:
            lines += [f"  fields that are not used: {', '.join(map(repr, unused))}"]
        if self.key == "data.path":
            lines += ["  the first, with what counts in «marks»:"]
            lines += [textwrap.indent(self.stored["example"].rstrip(), "  | ", lambda _: True)]
        return "\n".join(lines)


class Packed:
    """The conversations `numbers`, of which each fits a row."""

    def __init__(self, stream: Chats, numbers: np.ndarray, seed: int, order: str) -> None:
        self.stream, self.seed, self._order = stream, seed, ORDERS[order]
        self.seq_len = stream.config.train.seq_len
        places = stream.lengths[numbers] - 1
        in_rows, self._starts = pack(places, self.seq_len)
        self.numbers, self.windows = numbers[in_rows], len(self._starts) - 1
        self.fill = int(places.sum()) / max(self.windows * self.seq_len, 1)

    def sequence(self, number: int) -> Batch:
        epoch, index = divmod(number, self.windows)
        row = self._order(index, self.windows, self.seed, epoch)
        own = self.numbers[self._starts[row] : self._starts[row + 1]]
        texts = list(map(self.stream.conversation, own))
        return packed_row(texts, self.seq_len, self.stream.config.data.isolates)


class Conversations(Packed):
    """Those of data.path that are for training. About `share` of them are held out.

    Each has a key, and those with the highest keys are held out. `in_use` is the highest key that
    is trained on, so a resume can tell which ones its earlier runs have never seen.
    """

    def __init__(self, config: Config, share: float) -> None:
        stream = Chats(config)
        stream.refuse_if_empty()
        usable = np.flatnonzero(stream.fits)
        if config.data.split == "end":
            self._keys = stream.ends
            wanted = max(1, int(share * len(usable)))
        else:
            self._keys = stream.hashes()
            wanted = max(1, int((self._keys[usable] >= (1 - share) * _HASHES).sum()))
        keys = self._keys[usable]
        is_held = keys >= np.sort(keys)[-wanted]
        if not share or is_held.all():
            is_held[:] = False
        self.trained, self.rest = usable[~is_held], usable[is_held]
        self.held_out = len(self.rest)
        super().__init__(stream, self.trained, config.train.seed, config.data.ordering)
        self.in_use = int(self._keys[self.trained].max())

    def unseen(self, in_use: int) -> np.ndarray:
        """The held-out conversations that a run with that `in_use` did not train on."""
        return self.rest[self._keys[self.rest] > in_use]


def for_validation(stream: Chats, numbers: np.ndarray) -> Packed:
    """train.eval_sequences of them, from all over. Which ones does not depend on the packing."""
    wanted = min(len(numbers), stream.config.train.eval_sequences)
    return Packed(stream, numbers[np.arange(wanted) * len(numbers) // wanted], 0, "strided")
