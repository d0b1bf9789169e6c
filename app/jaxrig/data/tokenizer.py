"""From text to token ids: with a Hugging Face tokenizer, or as bytes.

The files beside tokenizer.json may declare tokens that it lacks. Transformers adds those when it
loads the folder, and so does this. Without them, their text would be cut into pieces.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrig.config.schema import Config
from jaxrig.data import hub
from jaxrig.util.errors import UsageError
from jaxrig.util.paths import private_dir, writable_dir, write_text

MAIN = "tokenizer.json"
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
TEMPLATE = "chat_template.jinja"
TEMPLATES = (TEMPLATE, "chat_template.json")
_ADDED = "added_tokens.json"
_OLDER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")  # only copied
_FILES = (MAIN, *_SETTINGS, *TEMPLATES, _ADDED, *_OLDER_FILES)
# A chat model's eos_token ends a turn. Its documents ended with another token in pretraining.
_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
_ENDS_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "<|eos|>", "<EOS>", "[EOS]")
_BYTE_SEPARATOR = b"\0"
_NAMED = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order that gives their ids
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def content(token: Any) -> Any:
    """Settings give a token as a string, or as an object."""
    return token.get("content") if isinstance(token, dict) else token


def _special(settings: dict[str, Any]) -> list[Any]:
    tokens = [settings.get(f"{name}_token") for name in _NAMED]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        tokens += more.values() if isinstance(more, dict) else more
    return [token for token in tokens if content(token)]


def _missing(
    main: dict[str, Any], settings: dict[str, Any], older: dict[str, int]
) -> list[tuple[int | None, dict[str, Any]]]:
    """Each one's id, where that is stated, and the arguments of its AddedToken.

    `older` is added_tokens.json, which counts only where the settings have no table of their own.
    """
    table = settings.get("added_tokens_decoder")
    numbered = {int(number): token for number, token in (table or {}).items()}
    if table is None:
        numbered = {number: token for token, number in older.items()}
    special = _special(settings)
    declared = [*sorted(numbered.items()), *((None, token) for token in special)]
    known = {token["content"] for token in main.get("added_tokens") or []}
    found = []
    for number, token in declared:
        text = content(token)
        if text in known:
            continue
        known.add(text)
        is_special = text in map(content, special)
        arguments = {"content": text, "special": is_special, "normalized": not is_special}
        if isinstance(token, dict):
            arguments |= {flag: token[flag] for flag in _FLAGS if flag in token}
        found.append((number, arguments))
    return found


class Piece(NamedTuple):
    """Whole documents, or a part of a text that is too long to encode at once."""

    texts: list[str]
    lead_in: str | None = None  # of a later part: it stands in for the text before, and is dropped
    ends: bool = True


def source(config: Config) -> tuple[str, str] | None:
    """The key that names the tokenizer, and its value. None means bytes."""
    if config.data.tokenizer is not None:
        return "data.tokenizer", config.data.tokenizer
    if config.model.pretrained is not None:
        return "model.pretrained", config.model.pretrained
    return None


def tokenizer_files(config: Config) -> list[Path]:
    """The tokenizer's files, by the names that Transformers expects. Empty where there is none."""
    named = source(config)
    if named is None:
        return []
    key, name = named
    path = Path(os.path.expanduser(name)).absolute()
    if key == "data.tokenizer" and os.path.isfile(path):
        if path.name not in _FILES:
            return [_renamed(path)]
        folder = path.parent
    elif name.endswith(".json") and not os.path.exists(path):
        raise UsageError(f"{key}={name}: there is no such file", remedy="check the path")
    else:
        folder = hub.fetch(name, _FILES, key)
    return [folder / file for file in _FILES if (folder / file).is_file()]


def _renamed(path: Path) -> Path:
    content = json.dumps(read_json(path))
    copy = private_dir("tokenizers") / hashlib.sha256(content.encode()).hexdigest()[:16] / MAIN
    if not copy.exists():
        writable_dir(copy.parent, "JAXRIG_CACHE_DIR")
        write_text(copy, content)
    return copy


def files_by_name(config: Config) -> dict[str, Path]:
    files = {path.name: path for path in tokenizer_files(config)}
    if (named := source(config)) and MAIN not in files:
        convert = "; Transformers' save_pretrained writes one from older files" if files else ""
        raise UsageError(
            f"{'='.join(named)} has no {MAIN}, so text cannot be turned into its tokens",
            remedy=f"set data.tokenizer to a hub id or a {MAIN}, or give token files{convert}",
        )
    return files


def _settings(files: dict[str, Path]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in _SETTINGS:
        if name in files:
            settings |= {k: v for k, v in read_json(files[name]).items() if v is not None}
    return settings


def _missing_tokens(files: dict[str, Path]) -> list[tuple[int | None, dict[str, Any]]]:
    older = read_json(files[_ADDED]) if _ADDED in files else {}
    try:
        return _missing(read_json(files[MAIN]), _settings(files), older)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise UsageError(
            f"the added tokens of {files[MAIN].parent} cannot be read: {error}",
            remedy="load the tokenizer in Transformers, and save_pretrained",
        ) from None


def digest(config: Config) -> str:
    """A name for the tokenizer that changes with its content. It does not load the library."""
    files = files_by_name(config)
    if not files:
        return "bytes"
    parts = [files[name].read_bytes() for name in (MAIN, *_SETTINGS) if name in files]
    parts += [json.dumps(token).encode() for token in _missing_tokens(files)]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not a tokenizer's JSON file: {error}",
            remedy=f"give a {MAIN}, or its folder; in a Git clone, run `git lfs pull`",
        ) from None


class Bytes:
    dtype: np.dtype[Any] = np.dtype(np.uint8)
    size = 256
    description = "UTF-8 bytes; a zero byte ends each record"
    end = _BYTE_SEPARATOR[0]

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        parts = [
            text.encode() + (_BYTE_SEPARATOR if piece.ends else b"")
            for piece in pieces
            for text in piece.texts
        ]
        return np.frombuffer(b"".join(parts), self.dtype)


class Subwords:
    """A tokenizer.json. Each document gets the tokenizer's own start, if any, and one end."""

    def __init__(self, files: dict[str, Path]) -> None:
        self.tokenizer, self._files = _loaded(files), files
        self.settings = settings = _settings(files)
        self.size = max(self.tokenizer.get_vocab().values()) + 1
        self.dtype: np.dtype[Any] = np.dtype(np.uint16 if self.size <= 2**16 else np.uint32)
        self.start = self._start(settings)
        self.end = self._end(settings, files[MAIN])
        start, end = self.spelled(self.start), self.spelled([self.end])
        self.description = f"each document is {start}TEXT{end}"
        self.joint = end + start if self._can_join(end + start) else None
        self._opens = re.compile(rf"(\s*({re.escape(start or end)}|{re.escape(end)}))+")
        self._closes = re.compile(rf"(\s*{re.escape(end[::-1])})+")  # for a reversed text
        self._end_text = end

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=special).ids)

    def ids_of_each(self, texts: list[str]) -> list[np.ndarray]:
        # Before 1.0, only the fast call spares the offsets of the tokens.
        batch = getattr(self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch)
        return list(map(_array, batch(texts, add_special_tokens=False)))

    def added(self) -> dict[str, int]:
        """The tokens that are never split or merged, with their ids."""
        listed = read_json(self._files[MAIN]).get("added_tokens") or []
        tokens = [*listed, *(token for _, token in _missing_tokens(self._files))]
        return {each["content"]: self.tokenizer.token_to_id(each["content"]) for each in tokens}

    def spelled(self, ids: list[int]) -> str:
        return "".join(map(self.tokenizer.id_to_token, ids))

    def _known(self, *tokens: Any) -> int | None:
        """The id of the first of these tokens that the tokenizer has."""
        ids = (self.tokenizer.token_to_id(token) for token in tokens if isinstance(token, str))
        return next((number for number in ids if number is not None), None)

    def _start(self, settings: dict[str, Any]) -> list[int]:
        plain, framed = self._ids("a"), self._ids("a", special=True)
        if plain and plain[0] in framed[1:] and framed[0] != plain[0]:
            return framed[: framed.index(plain[0])]
        first = self._known(content(settings.get("bos_token")))
        return [first] if settings.get("add_bos_token") and first is not None else []

    def _end(self, settings: dict[str, Any], path: Path) -> int:
        stated = content(settings.get("eos_token"))
        if stated in _ENDS_OF_TURN:
            end = self._known(*_ENDS_OF_TEXT, stated)
        else:
            end = self._known(stated, *_ENDS_OF_TEXT, content(settings.get("sep_token")))
        if end is None:
            raise UsageError(
                f"{path} has no end-of-text token that jaxrig knows ({', '.join(_ENDS_OF_TEXT)})",
                remedy=f'put a tokenizer_config.json with {{"eos_token": "..."}} beside a {MAIN}',
            )
        return end

    def _can_join(self, joint: str) -> bool:
        """Whether documents, joined by their end token, give the ids that they give apart.

        That saves most of the cost of short documents. It fails where a tokenizer treats the start
        of its input specially (Llama 2), or where the end token takes up the spaces around it.
        """
        samples = ["a", "b c.", " d ", "\ne\n", "1", "  ", "É<", "f"]
        apart = [n for text in samples for n in (*self._ids(text), self.end, *self.start)]
        return self._ids(joint.join(samples) + joint) == apart

    def _unframed(self, piece: Piece) -> Piece:
        """Without a start or an end that a text spells out, which would then come twice."""
        texts = []
        for text in piece.texts:
            if piece.lead_in is None and (opening := self._opens.match(text)):
                text = text[opening.end() :]
            if piece.ends and text.rstrip().endswith(self._end_text):
                text = self._closes.sub("", text[::-1], count=1)[::-1]
            texts.append(text)
        return piece._replace(texts=[text for text in texts if text] or [""])

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        pieces = [self._unframed(piece) for piece in pieces]
        if self.joint:
            pieces = [piece._replace(texts=[self.joint.join(piece.texts)]) for piece in pieces]
        texts = [(piece.lead_in or "") + text for piece in pieces for text in piece.texts]
        encoded = iter(self.ids_of_each(texts))
        start, end = np.array(self.start, self.dtype), np.array([self.end], self.dtype)
        parts = []
        for piece in pieces:
            for ids in itertools.islice(encoded, len(piece.texts)):
                if piece.lead_in is None:
                    parts += [start, ids]
                else:
                    parts.append(ids[len(self._ids(piece.lead_in)) :])
                if piece.ends:
                    parts.append(end)
        return np.concatenate(parts, dtype=self.dtype, casting="unsafe")


Encoder = Bytes | Subwords


def load(config: Config) -> Encoder:
    files = files_by_name(config)
    return Subwords(files) if files else Bytes()


def check_vocabulary(config: Config, encoder: Encoder) -> None:
    """A pretrained model may lack rows for added tokens that no text has: its ids are checked."""
    if config.data.tokenizer and not config.model.pretrained and encoder.size > config.model.vocab:
        raise UsageError(
            f"data.tokenizer={config.data.tokenizer} has {encoder.size} tokens, more than the "
            f"model's vocabulary of {config.model.vocab}",
            remedy=f"set model.vocab={encoder.size}",
        )


def _array(encoding: Any) -> np.ndarray:
    if hasattr(type(encoding), "ids_dlpack") and len(encoding):
        return np.from_dlpack(encoding.ids_dlpack)
    return np.array(encoding.ids, np.uint32)


def _loaded(files: dict[str, Path]) -> Any:
    """A saved tokenizer may truncate and pad, which would lose text and add filler."""
    import tokenizers  # a cache that serves needs none

    path, missing = files[MAIN], _missing_tokens(files)
    content = read_json(path) | {"truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
        tokenizer.add_tokens([tokenizers.AddedToken(**token) for _, token in missing])
        if hasattr(tokenizer, "compile"):  # since 1.0
            tokenizer = tokenizer.compile()
    except Exception as error:  # before 1.0, the library raises Exception itself
        raise UsageError(
            f"{path} is not a tokenizer that tokenizers {tokenizers.__version__} can load: {error}",
            remedy=f"give the model's {MAIN}, or its folder",
        ) from None
    for number, token in missing:
        found = tokenizer.token_to_id(token["content"])
        if number not in (None, found):
            raise UsageError(
                f"the added token {token['content']} has id {found} by {path}, and {number} by "
                "the files beside it",
                remedy="use the files that were saved together",
            )
    return tokenizer
