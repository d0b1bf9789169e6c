"""Which files of a folder are its validation and test splits, by their names.

The words of a split are ordinary words too: `web_dev.jsonl` is about the web. So one marks a split
only where the name says nothing else (`val_0.bin`, `test/`), or where the name beside it shows what
it was split from (`wiki.test.txt` beside `wiki.train.txt`). Each folder on the way is judged too.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from jaxrig.util import text
from jaxrig.util.errors import UsageError

_HELD_BACK = frozenset({"val", "valid", "validation", "dev", "eval", "test"})
_TRAINING = frozenset({"train", "training"})
TRAIN, VALIDATION = "train", "validation"
# By a word of a name, its split, as the hub has them. A name with several has the first of these.
SPLITS = {
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], VALIDATION),
    **dict.fromkeys(["train", "training"], TRAIN),
}
_NO_TOPIC = ("val", "valid")  # at the end of a name, these mean nothing but a split
_FILLERS = frozenset(
    {"of", "v", "set", "split", "part", "shard", "chunk", "data", "dataset", "ids", "tokens"}
)
_DIGEST = re.compile(r"(?<![a-z\d])[a-f\d]{8,}(?![a-z\d])")  # as the hub puts in a shard's name
_PAGES = (".md", ".rst")


@dataclass(frozen=True)
class _Name:
    """Of a file or a folder."""

    path: Path
    words: tuple[str, ...]

    @property
    def topic(self) -> frozenset[str]:
        return frozenset(self.words) - _HELD_BACK - _TRAINING - _FILLERS

    @property
    def says_training(self) -> bool:
        return bool(_TRAINING.intersection(self.words))

    @property
    def says_held_back(self) -> bool:
        return bool(_HELD_BACK.intersection(self.words)) and not self.says_training


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()
    return tuple(re.findall(r"[^\W\d_]+", _DIGEST.sub("", spaced)))


def named_by(name: str) -> str | None:
    words = _words(name)
    return next((split for word, split in SPLITS.items() if word in words), None)


def _stem(path: Path) -> str:
    if path.suffix.lower() in text.PACKED_SUFFIXES:
        path = path.with_suffix("")
    return path.stem


class Tree:
    """The names on the way to each file, from the folder that all of them share."""

    def __init__(self, paths: Collection[Path]) -> None:
        shared = Path(os.path.commonpath([path.absolute().parent for path in paths]))
        self._ways: dict[Path, list[_Name]] = {}
        # By folder, one name for each spelling: a thousand numbered shards count once.
        self._entries: dict[Path, dict[tuple[str, ...], _Name]] = defaultdict(dict)
        for path in paths:
            file = path.absolute()
            folders = [each for each in reversed(file.parents) if shared in each.parents]
            way = [_Name(folder, _words(folder.name)) for folder in folders]
            self._ways[path] = [*way, _Name(file, _words(_stem(file)))]
            for name in self._ways[path]:
                self._entries[name.path.parent].setdefault(name.words, name)

    def _beside(self, name: _Name) -> list[_Name]:
        entries = self._entries[name.path.parent].values()
        return [other for other in entries if other.words != name.words]

    def is_training(self, path: Path) -> bool:
        for name in self._ways[path]:
            if "train" in name.words:
                return True
            if name.says_training:  # `dog_training` is a topic
                scored = [other.topic for other in self._beside(name) if other.says_held_back]
                if not name.topic or name.topic in scored:
                    return True
        return False

    def is_held_back(self, path: Path, is_prose: bool) -> bool:
        way = self._ways[path]
        for name in way:
            if name.says_training and not name.topic and not _HELD_BACK.intersection(name.words):
                return False
            if not name.says_held_back:
                continue
            if self._has_training_beside(name):
                return True
            if is_prose and _is_split_of_prose(name, way):
                return True
            if not is_prose and self._is_split_of_records(name):
                return True
            self._refuse_doubt(name)
        return False

    def _has_training_beside(self, name: _Name) -> bool:
        training = [other for other in self._beside(name) if other.says_training]
        if training and not name.topic:
            return True
        return any(other.topic <= name.topic for other in training)

    def _is_split_of_records(self, name: _Name) -> bool:
        if not name.topic or name.words[-1] in _NO_TOPIC:
            return True
        # Of `web_dev` and `web_dev_test`, the split is the one with a word that the other lacks.
        marks = _HELD_BACK.intersection(name.words)
        kin = [other for other in self._beside(name) if other.topic == name.topic]
        return any(marks.difference(other.words) for other in kin)

    def _refuse_doubt(self, name: _Name) -> None:
        for other in self._beside(name):
            if "train" in other.words:
                raise UsageError(
                    f"{name.path} may be a validation or test split, since it lies beside "
                    f"{other.path.name}, or it may be data to train on",
                    remedy="if it is a split, give it as data.validation, or name the other files "
                    "in data.path by a glob; if it is not, rename it",
                )


def _is_split_of_prose(name: _Name, way: list[_Name]) -> bool:
    """A manual has `validation.md` and `dev/`, and its names alone make no split."""
    if name.topic:
        return False
    if name is way[-1]:
        return not any(suffix.lower() in _PAGES for suffix in name.path.suffixes)
    return name is way[0] and "dev" not in name.words
