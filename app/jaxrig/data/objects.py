"""The records in a JSON file that is one object: a record, a wrapper, splits, or pandas' table."""

from collections.abc import Callable
from typing import Any

from jaxrig.data import cells, splits
from jaxrig.util.errors import UsageError

Keys = Callable[[Any], list[str]]  # from a record's names, those that make it a conversation
_DEEPEST = 3  # wrappers around the records


def _by_columns(whole: dict[str, Any], keys: list[str]) -> list[Any] | None:
    """Each column is a list, or goes from the index to the values. Other fields are for all."""
    first = whole[keys[0]]
    if isinstance(first, list):
        if any(cells.is_message(each) or cells.is_part(each) for each in first):
            return None
        whole = {
            name: dict(enumerate(x)) if isinstance(x, list) and len(x) == len(first) else x
            for name, x in whole.items()
        }
    elif cells.is_message(first):
        return None
    index = whole[keys[0]].keys() if isinstance(whole[keys[0]], dict) else None
    names = {name for name, x in whole.items() if isinstance(x, dict) and x.keys() == index}
    if not index or not names.issuperset(keys):
        return None
    return [{name: x[at] if name in names else x for name, x in whole.items()} for at in index]


def _chosen(names: list[str], is_validation: bool) -> str:
    """Of the keys that hold records."""
    by_split = {name: splits.named_by(name) for name in names}
    wanted = names if is_validation else [n for n in names if by_split[n] == splits.TRAIN]
    if not wanted and len(names) == 1 and by_split[names[0]] is None:
        wanted = names
    if len(wanted) != 1:
        raise UsageError(
            f"it has records under {', '.join(repr(name[:40]) for name in names[:12])}, and "
            + ("data.validation takes one split" if is_validation else "no one split 'train'"),
            remedy="save each split that you want in a file of its own, as a list",
        )
    return wanted[0]


def _table(whole: Any, keys_of: Keys, is_validation: bool, depth: int) -> list[Any] | None:
    if isinstance(whole, list):
        first = next((row for row in whole if row is not None), None)
        is_record = isinstance(first, dict) and keys_of(first) and not cells.is_message(first)
        return whole if is_record else None
    if not isinstance(whole, dict) or not whole or depth > _DEEPEST:
        return None
    names, rows = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and isinstance(rows, list) and keys_of(names):  # orient="split"
        fits = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if fits else None
    tables = {name: _table(x, keys_of, is_validation, depth + 1) for name, x in whole.items()}
    held, keys = [name for name in tables if tables[name]], keys_of(whole)
    if keys and not set(keys) & set(held):
        return _by_columns(whole, keys)
    if held:
        name = _chosen(held, is_validation)
        # What stands beside the records is a field of each: a system prompt, or an unused split.
        beside = {key: None if key in held else x for key, x in whole.items() if key != name}
        beside = {key: x for key, x in beside.items() if not keys_of([key])}
        return [beside | row if isinstance(row, dict) else row for row in tables[name] or ()]
    is_split = any(name in splits.SPLITS for name in whole)
    is_by_index = all(isinstance(row, dict) and keys_of(row) for row in whole.values())
    return list(whole.values()) if is_by_index and not is_split else None


def records_of(whole: Any, keys_of: Keys, is_validation: bool) -> list[Any]:
    return (isinstance(whole, dict) and _table(whole, keys_of, is_validation, 0)) or [whole]
