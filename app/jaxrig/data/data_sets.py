"""A data set of the Hugging Face hub, `owner/name:subset:split@revision`, as files on this host.

The card's `configs` say which files a split has, and else their names do, as for `datasets`. Only
those files are downloaded. The launcher puts `@commit` after the name, so the ranks, a repeat and a
resume all read the same files.
"""

import collections
import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxrig.data import hub, splits
from jaxrig.util.errors import UsageError, closest

_NAME = re.compile(
    r"(?P<id>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?P<parts>(:[^:@/]+){0,2})"
    r"(@(?P<revision>[\w./-]+))??(@(?P<commit>[0-9a-f]{40}))?",
    re.ASCII,
)
_FILE_ENDING = re.compile(r"\.(jsonl?|[ct]sv|parquet|arrow|txt|npy|bin|gz|zst)$", re.IGNORECASE)
_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}[^/]*")
_CARD = "README.md"
_MOST_CARD_BYTES = 1 << 22
_MOST_PATTERNS = 4096  # of a subset
_LISTED = 20
Splits = dict[str, list[str]]  # the files of each


def _parts(name: str | None) -> re.Match[str] | None:
    """None for a path. `data/typo` beside a folder `data` is one, though it matches no file."""
    found = _NAME.fullmatch(name or "")
    if not found or os.path.lexists(found[0]):
        return None
    is_bare = found[0] == found["id"]
    if is_bare and (os.path.isdir(found["owner"]) or _FILE_ENDING.search(found[0])):
        return None
    return found


def is_name(name: str | None) -> bool:
    return _parts(name) is not None


def is_pin_of(pinned: str | None, name: str | None) -> bool:
    return is_name(name) and str(pinned).startswith(f"{name}@")


def _snapshot(name: re.Match[str], key: str, patterns: Iterable[str]) -> Path:
    revision = name["commit"] or name["revision"]
    return hub.asked(
        lambda: hub.download(name["id"], list(patterns), hub.DATA_SET, revision),
        name[0],
        key,
        hub.DATA_SET,
    )


def _with_card(name: re.Match[str], key: str) -> Path:
    """The client warns where no file matches, and every repository begins with the second."""
    return _snapshot(name, key, [_CARD, ".gitattributes"])


def pinned(name: str | None, key: str) -> str | None:
    found = _parts(name)
    return f"{name}@{_with_card(found, key).name}" if found and not found["commit"] else name


def _sizes(repository: str, commit: str) -> dict[str, int]:
    """Of all files but hidden ones. A recent client has kept the list, and needs no network."""
    import huggingface_hub

    listed: Any = getattr(huggingface_hub, "get_cached_repo_tree", None)
    try:
        entries = listed and listed(repository, repo_type=hub.DATA_SET, revision=commit)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        entries = None
    entries = entries or huggingface_hub.list_repo_tree(
        repository, repo_type=hub.DATA_SET, revision=commit, recursive=True
    )
    return {
        entry.path: entry.size
        for entry in sorted(entries, key=lambda entry: entry.path)
        if hasattr(entry, "size") and not re.search(r"(^|/)(\.|/|__)", entry.path)
    }


def _subsets(card: Path) -> dict[str, dict[str, Any]]:
    from huggingface_hub import metadata_load

    if not card.exists():
        return {}
    if card.stat().st_size > _MOST_CARD_BYTES:
        raise ValueError(f"it has over {_MOST_CARD_BYTES:,} bytes, which is the limit")
    configs = (metadata_load(card) or {}).get("configs") or []
    return {_word(config.get("config_name", "default")): config for config in configs}


def _word(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"it has {type(value).__name__} where a name should be")
    return str(value)


def _matches(path: str, pattern: str) -> bool:
    """Only `**` goes through folders."""
    parts, reached = path.split("/"), {0}
    for piece in os.path.normpath(pattern).lstrip("/").split("/"):
        if piece == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            fitting = (at for at in reached if at < len(parts))
            reached = {at + 1 for at in fitting if fnmatch.fnmatchcase(parts[at], piece)}
        if not reached:
            return False
    return len(parts) in reached


def _by_names(files: list[str], sizes: dict[str, int], folder: str = "") -> Splits:
    """A file that names no split is for training, unless others are named so."""
    found: dict[str | None, list[str]] = collections.defaultdict(list)
    for path in files:
        within, _, file = path.removeprefix(folder).rpartition("/")
        shard = _SHARD.fullmatch(path) if within == "data" else None
        found[shard[1] if shard else splits.named_by(within) or splits.named_by(file)].append(path)
    unnamed = found.pop(None, [])
    if unnamed and not any(splits.named_by(str(name)) == splits.TRAIN for name in found):
        found[splits.TRAIN] = unnamed
    return {str(name): _of_one_format(paths, sizes) for name, paths in found.items()}


def _of_one_format(files: list[str], sizes: dict[str, int]) -> list[str]:
    """Many have their data twice, as JSON and as Parquet."""
    by_ending = collections.defaultdict(list)
    for path in files:
        by_ending[Path(path).suffix].append(path)
    return max(by_ending.values(), key=lambda paths: sum(map(sizes.__getitem__, paths)))


def _splits(subset: dict[str, Any], sizes: dict[str, int]) -> Splits:
    folder = os.path.normpath(_word(subset.get("data_dir") or ".")).strip("/")
    folder = "" if folder == "." else f"{folder}/"
    entries = subset.get("data_files") or "**"
    if isinstance(entries, dict) and "split" not in entries:
        entries = [{"split": name, "path": path} for name, path in entries.items()]
    patterns: dict[str | None, list[str]] = collections.defaultdict(list)
    for entry in entries if isinstance(entries, list) else [entries]:
        split, path = (
            (_word(entry["split"]), entry["path"]) if isinstance(entry, dict) else (None, entry)
        )
        patterns[split] += map(_word, path if isinstance(path, list) else [path])
        if sum(map(len, patterns.values())) > _MOST_PATTERNS:
            raise ValueError(f"a subset has over {_MOST_PATTERNS:,} paths, which is the limit")
    found: Splits = {}
    for split, own in patterns.items():
        whole = [glob.escape(folder) + each for each in own]
        files = [path for path in sizes if any(_matches(path, each) for each in whole)]
        found |= _by_names(files, sizes, folder) if split is None else {split: files}
    return {split: files for split, files in found.items() if files}


def _lacks(
    name: re.Match[str], key: str, what: str, wanted: str, known: Iterable[str]
) -> UsageError:
    known = list(known)
    listed = ", ".join(each[:60] for each in known[:_LISTED]) + ", ..." * (len(known) > _LISTED)
    return UsageError(
        f"{key}={name[0]}: the data set has no {what} {wanted!r}, but {listed}",
        closest=closest(wanted, known),
        remedy=f"name one, as in {key}={name['id']}:SPLIT, or {name['id']}:SUBSET:SPLIT",
    )


def _chosen(name: re.Match[str], key: str, card: Path, sizes: dict[str, int]) -> list[str]:
    subsets, words = _subsets(card), name["parts"].split(":")[1:]
    defaults = [n for n, each in subsets.items() if each.get("default")] or ["default"]
    subset = next(iter(subsets)) if len(subsets) == 1 else defaults[0]
    if not subsets:  # so a folder may be one
        folders = {path.partition("/")[0] for path in sizes if "/" in path}
        subsets = {"default": {}} | {
            each: {"data_dir": each} for each in sorted(folders) if each not in splits.SPLITS
        }
    if len(words) == 2 or (words and (words[0] in subsets or subset not in subsets)):
        subset = words.pop(0)
    if subset not in subsets:
        raise _lacks(name, key, "subset", subset, subsets)
    found = _splits(subsets[subset], sizes)
    if not found:
        raise UsageError(
            f"{key}={name[0]}: the data set has no JSON, CSV, Parquet, Arrow, text or token files",
            remedy="jaxrig runs no loading script and opens no archive: save the data as JSONL",
        )
    split = words[0] if words else splits.TRAIN if key == "data.path" else splits.VALIDATION
    same = (each for each in found if splits.SPLITS.get(each, each) == splits.SPLITS.get(split))
    split = split if split in found else next(same, split)
    if split not in found:
        raise _lacks(name, key, "split", split, found)
    return found[split]


def files_of(text: str, key: str, is_data: Callable[[Path], bool]) -> list[Path]:
    """Those of the split, in Hugging Face's cache."""
    import yaml

    name = _parts(pinned(text, key))
    assert name
    folder = _with_card(name, key)
    sizes = hub.asked(lambda: _sizes(name["id"], folder.name), text, key, hub.DATA_SET)
    sizes = {path: size for path, size in sizes.items() if is_data(Path(path))}
    try:
        chosen = _chosen(name, key, folder / _CARD, sizes)
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        RecursionError,
    ) as error:
        raise UsageError(
            f"{key}={text}: the `configs` of the data set's card cannot be read: {error}",
            remedy=f"`hf download {name['id']} --repo-type dataset`, and give the files",
        ) from None
    if missing := [path for path in chosen if not (folder / path).exists()]:
        needed = sum(sizes[path] for path in missing)
        free = shutil.disk_usage(next(filter(Path.exists, folder.parents))).free
        if needed > free:
            raise UsageError(
                f"{key}={text} has {needed:,} bytes to download, and {free:,} are free",
                remedy="choose a smaller subset or split, or set HF_HOME",
            )
        _snapshot(name, key, map(glob.escape, missing))
    return [folder / path for path in chosen]
