"""Which files a path means, and what each one holds.

A dataset's folder holds more than its data: a README, the script that made it, the validation
split, the text that its tokens came from. Those are left out, each with its reason.
"""

import glob
import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from jaxrig.config.schema import DataConfig
from jaxrig.data import data_sets, fields, forms, hub, objects, records, splits
from jaxrig.data.fields import Columns
from jaxrig.util import text
from jaxrig.util.errors import UsageError
from jaxrig.util.folders import read_record

TOKENS, TEXT = "tokens", "text"
OTHER = "other"  # source code and the like: it is text, unless it lies beside a dataset
_KINDS = {
    **dict.fromkeys([".npy", ".bin"], TOKENS),
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines"], "JSON"),
    **dict.fromkeys([".csv", ".tsv"], "CSV"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    **dict.fromkeys([".arrow", ".feather"], "Arrow"),
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], TEXT),
}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying|notice|citation|(md5|sha\d+)sums?)(\.(md|txt|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|tokenizer|tokenizer_config|special_tokens_map|vocab)\.json"
    r"|merges\.txt|requirements\.txt|thumbs\.db|desktop\.ini|_success"
    r"|.*\.(png|jpe?g|gif|ico|pyc|pkl|md5|sha256|crc|lock)",
    re.IGNORECASE,
)
_ABOUT_THE_TOKENS = re.compile(
    r"(?<![a-z])(masks?|labels?|targets|token_type|positions|offsets|lengths|lens"
    r"|(position|segment|doc|document|sample|shuffle)_?(ids|idx|index))(?![a-z])",
    re.IGNORECASE,
)
NOT_IDS = "named as a mask, labels or an index, and not as token ids"
_OPENERS = ("prompt", "instruction", "question")
_HIDDEN = (".", "__MACOSX", "__pycache__", "~$")
_SCRIPTS = (".py", ".sh", ".ipynb")
_PROSE_SHARE = 0.75
_WIKITEXT = (".raw", ".tokens")  # of unknown kinds, those that come in splits
# Files that are left out as by-products may be this many times the data, or this small.
_MOST_BESIDE, _FEW_BYTES = 32, 1 << 20


@dataclass
class Selection:
    kinds: dict[Path, str] = field(default_factory=dict)  # the files to read, in order
    left_out: dict[Path, str] = field(default_factory=dict)  # with the reason

    def leave_out(self, reason: str, unwanted: Callable[[Path], object]) -> None:
        for path in [path for path in self.kinds if unwanted(path)]:
            del self.kinds[path]
            self.left_out[path] = reason

    def leave_out_unless_all(self, reason: str, unwanted: Callable[[Path], object]) -> None:
        if not all(map(unwanted, self.kinds)):
            self.leave_out(reason, unwanted)


def default_corpus() -> Selection:
    return Selection(dict.fromkeys(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), TEXT))


def of_key(data: DataConfig, key: str) -> Selection:
    """Those of data.path, without those that are scored, or those of data.validation."""
    validation, columns = None, fields.columns_of(data)
    if data.validation is not None and (data.path is not None or key != "data.path"):
        validation = select(data.validation, "data.validation", data.field, columns=columns)
    if key != "data.path" and validation:
        return validation
    if data.path is None:
        return default_corpus()
    return select(data.path, key, data.field, validation, columns)


def are_conversations(data: DataConfig, key: str) -> bool:
    return forms.are_conversations(of_key(data, key).kinds, data)


def select(
    pattern: str,
    key: str,
    text_field: str | None,
    validation: Selection | None = None,
    columns: Columns | None = None,
) -> Selection:
    """The files of data.path or data.validation (`key`), without those of `validation`."""
    columns = columns or {}
    kind_of = partial(_kind, text_field=text_field, columns=columns)
    is_hubs = data_sets.is_name(pattern)
    paths = data_sets.files_of(pattern, key, _is_data) if is_hubs else _paths(pattern, key)
    if len(paths) == 1 and not os.path.isdir(os.path.expanduser(pattern)):
        return Selection({paths[0]: kind_of(paths[0])})
    found = Selection(dict.fromkeys(paths, OTHER))
    found.leave_out("not data", lambda path: _ABOUT_THE_DATA.fullmatch(path.name))
    found.leave_out("an index", lambda path: path.suffix == ".idx")
    found.leave_out("not listed in the state.json beside it", _is_unlisted)
    found.kinds = {path: kind_of(path) for path in found.kinds}
    found.leave_out("empty", lambda path: not path.stat().st_size)
    if len(found.kinds) > 1:
        found.leave_out_unless_all(
            "holds no documents",
            lambda path: found.kinds[path] == "JSON" and _is_metadata(path, text_field, columns),
        )
    if validation:
        scored = {path.resolve() for path in validation.kinds}
        found.leave_out_unless_all("it is data.validation", lambda path: path.resolve() in scored)
    _leave_out_companions(found)
    if TOKENS in found.kinds.values():
        _keep_only(found, {TOKENS}, "not a token file", key)
    elif records.READERS.keys() & found.kinds.values():
        _keep_only(found, {*records.READERS, TEXT}, "not a file of documents", key)
    elif _is_mostly_prose(found):
        found.leave_out("a script", lambda path: path.suffix in _SCRIPTS)
    if not is_hubs:  # whose card may put any name in a split
        _leave_out_other_splits(found, key)
    return found


def _kind_by_name(path: Path) -> str:
    name = Path(path.stem) if path.suffix.lower() in text.PACKED_SUFFIXES else path
    return _KINDS.get(name.suffix.lower(), OTHER)


def _is_data(path: Path) -> bool:
    return _kind_by_name(path) != OTHER and not _ABOUT_THE_DATA.fullmatch(path.name)


def _is_unlisted(path: Path) -> bool:
    """`datasets` leaves the results of each `map` and `shuffle` beside what it has saved."""
    if path.suffix != ".arrow":
        return False
    state = read_record(path.with_name("state.json"), "_data_files")
    return bool(state) and {"filename": path.name} not in state["_data_files"]


def _leave_out_companions(found: Selection) -> None:
    """First of all: `labels.npy` must not make a folder of documents one of token files."""
    arrays = [path for path, kind in found.kinds.items() if kind == TOKENS]
    if not arrays:
        return
    shared = os.path.commonpath([path.absolute().parent for path in arrays])
    named = {p for p in arrays if _ABOUT_THE_TOKENS.search(str(p.absolute())[len(shared) :])}
    if any(kind != OTHER for path, kind in found.kinds.items() if path not in named):
        found.leave_out(NOT_IDS, named.__contains__)


def _keep_only(found: Selection, kinds: set[str], reason: str, key: str) -> None:
    """Leave out the other kinds, unless they are so much more that they must be the data."""
    kept = [path for path, kind in found.kinds.items() if kind in kinds]
    others = [path for path, kind in found.kinds.items() if kind not in kinds]
    limit = max(_MOST_BESIDE * _size(kept), _FEW_BYTES)
    if _size(others) > limit:
        readable = [p for p in others if found.kinds[p] != OTHER or b"\0" not in text.head(p)]
        if _size(readable) > limit:
            raise UsageError(
                f"{key} holds two kinds of data, which cannot be read together: "
                f"{_size(kept):,} bytes like {kept[0]}, and {_size(readable):,} like {readable[0]}",
                remedy=f"choose one with a glob, as in {key}='FOLDER/**/*{readable[0].suffix}'",
            )
    found.leave_out(reason, lambda path: found.kinds[path] not in kinds)


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _is_mostly_prose(found: Selection) -> bool:
    """In a folder of source code, the scripts are the data."""
    sizes = {path: path.stat().st_size for path in found.kinds}
    prose = sum(size for path, size in sizes.items() if found.kinds[path] == TEXT)
    return prose > _PROSE_SHARE * sum(sizes.values())


def _paths(pattern: str, key: str) -> list[Path]:
    expanded = os.path.expanduser(pattern)
    prefix = expanded.removesuffix(".idx")  # Megatron names a pair of files by what they share
    if os.path.isfile(f"{prefix}.idx") and os.path.isfile(f"{prefix}.bin"):
        return [Path(f"{prefix}.bin")]
    matches = [expanded]
    if not os.path.exists(expanded):
        matches = sorted(glob.glob(expanded, recursive=True))
    if not matches:
        raise UsageError(
            f"{key}={pattern} matches no file",
            closest=hub.closest_path(pattern),
            remedy="give a file, a folder or a glob; in the container, keep it under data/. A "
            "data set of the hub is OWNER/NAME:train",
        )
    paths: list[Path] = []
    seen: set[Path] = set()
    for match in map(Path, matches):
        paths += _walk(match, seen) if match.is_dir() else [match]
    for path in paths:
        if not path.is_file():
            what = "is a pipe or a device" if path.exists() else "is a link to nothing"
            raise UsageError(
                f"{path} {what}",
                remedy="give regular files; in the container, links must stay inside data/",
            )
    return list(dict.fromkeys(paths))


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, and a folder that is reached twice is read once."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_HIDDEN):
            continue
        if path.is_dir():
            yield from _walk(path, seen)
        elif path.is_file() or not path.exists():
            yield path


def _kind(path: Path, text_field: str | None, columns: Columns) -> str:
    kind = _kind_by_name(path)
    if kind not in (TEXT, OTHER):
        return kind
    start = text.head(path)
    if start.startswith(b"PAR1\x15"):
        return "Parquet"
    if start.startswith(b"\x93NUMPY"):
        return TOKENS
    opening = start.decode(text.encoding_of(start), "replace")
    if not re.match(r'[\s\[]*\{\s*"', opening):
        return kind
    names = re.findall(r'"([^"]*)"\s*:', opening)
    # The answer may come after the end of the opening.
    telling = [text_field or records.DEFAULT_FIELD, *(fields.named(columns) or _OPENERS)]
    is_record = fields.keys_of(names, columns) or any(records.matching(names, x) for x in telling)
    return "JSON" if is_record else kind


def _is_metadata(path: Path, text_field: str | None, columns: Columns) -> bool:
    """Whether a .json file is one small object without the text field."""
    if path.suffix.lower() != ".json" or path.stat().st_size > text.BLOCK:
        return False
    whole = read_record(path)
    if not whole:
        return path.read_bytes().strip() == b"{}"
    keys_of = partial(fields.keys_of, columns=columns)
    try:
        if keys_of(whole) or objects.records_of(whole, keys_of, False) != [whole]:
            return False
    except UsageError:  # about its conversations, and their reader says it again
        return False
    outer = text_field and text_field.partition(".")[0]
    rows = [row for row in records.unwrapped(whole, text_field) if isinstance(row, dict)]
    return not any(
        records.matching(row, text_field) or records.matching(row, outer) for row in rows
    )


def _leave_out_other_splits(found: Selection, key: str) -> None:
    """Source code has no splits: `test_main.py` and `train.py` are data like the rest."""
    data = {p: kind for p, kind in found.kinds.items() if kind != OTHER or p.suffix in _WIKITEXT}
    if not data:
        return
    tree = splits.Tree(data)
    if key == "data.validation":
        named = {path for path in data if tree.is_training(path)}
        reason = "named as training data"
    else:
        named = {path for path in data if tree.is_held_back(path, is_prose=data[path] == TEXT)}
        reason = "named as validation or test data; to score it, set data.validation"
    found.leave_out_unless_all(reason, named.__contains__)
