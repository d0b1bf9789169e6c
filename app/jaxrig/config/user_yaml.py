"""Read a user's YAML file as it was meant, and refuse one that would swamp the host.

YAML 1.1 retypes what looks like a number: 010 is 8, 1.10 is 1.1 and 1:30 is 90. So the values of
variables, flags and paths stay as typed here, and elsewhere only plain decimals are numbers.

Hydra reads the user's presets in the same way, through `PresetSource`.

Aliases, files that include each other twice over, and ${...} that refer to each other twice over
double with each line. The libraries follow them to the end, so all three are counted first.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from jaxrig.config.overrides import MOST_NESTING, TEXT_KEYS, spelt
from jaxrig.util.errors import UsageError
from jaxrig.util.text import decode

# Both are counted with every alias written out: ten short lines can stand for a billion values.
MOST_VALUES = 10_000
MOST_BYTES = 2**20
MOST_REFERENCES = 1000  # ${...}, each counted as often as it is reached
MOST_INCLUDES = 256  # files behind one option, each counted as often as it is included

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([^${}:,\s]*)")
_WHOLE = re.compile(r"[-+]?(0|[1-9][\d_]{0,99})")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


def _too_large(path: Path, what: str) -> UsageError:
    return UsageError(
        f"{path} is past jaxrig's limit of {what}", remedy="shorten it; an alias counts in full"
    )


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise _too_large(path, f"{MOST_BYTES:,} bytes")
        return decode(data)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", remedy="check the file") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text", remedy="save it as UTF-8") from None


def _check_size(path: Path, text: str) -> None:
    """From the parser's events, which come one at a time, before anything is built."""
    if text.count("${") > MOST_REFERENCES:
        raise _too_large(path, f"{MOST_REFERENCES:,} references")
    values = characters = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and characters under each
    unclosed = []
    for event in yaml.parse(text, _LOADER):
        size = (0, 0)
        if isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = (1, len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, size)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, characters))
            size = (1, 0)
            anchors[event.anchor] = (MOST_VALUES, 0)  # an alias inside its own anchor has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unclosed.pop()
            anchors[anchor] = (values - values_before, characters - characters_before)
        values, characters = values + size[0], characters + size[1]
        if len(unclosed) > MOST_NESTING:
            raise _too_large(path, f"{MOST_NESTING} levels of nesting")
        if values > MOST_VALUES or characters > MOST_BYTES:
            raise _too_large(path, f"{MOST_VALUES:,} values or {MOST_BYTES:,} bytes")


def _fault(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _stays_text(keys: tuple[str, ...], text: str, value: Any) -> bool:
    """Whether reading `text` as `value` would lose something. `keys` lead to it from the top."""
    key = ".".join(keys).replace("+", "").removeprefix("overrides.")
    parts = key.split(".")
    if key in TEXT_KEYS or parts[0] == "defaults":
        return True
    if parts[0] == "workload" or parts[-2:-1] not in (["env"], ["flags"]):
        return False
    if isinstance(value, bool) and parts[-2] == "flags":  # XLA is asked how it spells one
        return False
    return spelt(value) != text or (isinstance(value, float) and value.is_integer())


def _typed(node: yaml.ScalarNode, kind: str) -> Any:
    text = node.value
    if kind == "bool":
        return text.lower() in ("true", "yes", "on")
    if kind == "int" and _WHOLE.fullmatch(text):
        return int(text.replace("_", ""))
    if _DECIMAL.fullmatch(text) or (kind == "float" and ":" not in text):
        return yaml.SafeLoader("").construct_yaml_float(node)
    return text


def _scalar(node: yaml.ScalarNode, keys: tuple[str, ...]) -> Any:
    kind, text = node.tag.removeprefix(_TAG), node.value
    if kind not in ("str", "null", "bool", "int", "float", "timestamp", "value"):
        raise _fault(node, f"jaxrig does not read the tag {node.tag}")
    if kind == "null":
        return None
    value = text if node.style else _typed(node, kind)  # a style: quotes, or a block
    return text if _stays_text(keys, text, value) else value


def _data(node: yaml.Node, keys: tuple[str, ...], depth: int = 0) -> Any:
    if depth > MOST_NESTING:  # by aliases, which the events did not follow
        raise _fault(node, f"it nests deeper than jaxrig's limit of {MOST_NESTING}")
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, keys)
    if isinstance(node, yaml.SequenceNode):
        return [_data(item, keys, depth + 1) for item in node.value]
    inherited: dict[str, Any] = {}
    own = {}
    for key, value in node.value:
        if key.tag == f"{_TAG}merge":  # <<: *other
            others = _data(value, keys, depth + 1)
            for other in others if isinstance(others, list) else [others]:
                if not isinstance(other, dict):
                    raise _fault(key, "<< takes `name: value` pairs")
                inherited = other | inherited
        elif not isinstance(key, yaml.ScalarNode):
            raise _fault(key, "a name must be plain text")
        elif key.value in own:
            raise _fault(key, f"{key.value} is given twice")
        else:
            own[key.value] = _data(value, (*keys, key.value), depth + 1)
    return inherited | own


def load(path: Path) -> dict[str, Any]:
    text = text_of(path)
    try:
        _check_size(path, text)
        root = yaml.compose(text, _LOADER)
        data = None if root is None else _data(root, ())
    except (yaml.YAMLError, ValueError) as error:
        # Not PyYAML's whole message, which quotes the line, and that may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UsageError(
            f"cannot read {where}: {getattr(error, 'problem', 'it is not YAML text')}",
            remedy="check its YAML, and quote a value that holds punctuation",
        ) from None
    if not isinstance(data, dict | None):
        raise UsageError(f"{path} holds no settings", remedy="give it `name: value` pairs")
    return data or {}


def _included(path: Path, root: Path, defaults: Any) -> Iterator[Path]:
    """The files that a `defaults` list names, in any of Hydra's spellings."""
    for entry in defaults if isinstance(defaults, list) else []:
        names = [str(entry).partition("@")[0]]
        if isinstance(entry, dict):  # group: option, or group: [option, ...]
            names = [
                f"{group.rpartition(' ')[2].partition('@')[0]}/{option}"
                for group, options in entry.items()
                for option in (options if isinstance(options, list) else [options])
            ]
        for name in names:
            folder = root if name.startswith("/") else path.parent
            yield folder / f"{name.lstrip('/').removesuffix('.yaml')}.yaml"


def check_includes(path: Path, chain: tuple[Path, ...], count: int) -> None:
    """`chain` holds the files that led to this one, and `count` is how many were read."""
    if path in chain:
        raise UsageError(f"{path} includes itself", remedy="take it out of the defaults list")
    if len(chain) >= MOST_NESTING or count > MOST_INCLUDES:
        raise UsageError(
            f"{chain[0]} includes more files than jaxrig's limit: "
            f"{MOST_INCLUDES} in all, nested {MOST_NESTING} deep",
            remedy="shorten the defaults lists",
        )


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _values_in(data: Any) -> int:
    return 1 + sum(map(_values_in, _children(data).values()))


def _check_preset(path: Path, root: Path) -> None:
    """Follow its `defaults` as Hydra will, but only count."""
    contents: dict[Path, dict[str, Any]] = {}
    pending: list[tuple[Path, tuple[Path, ...]]] = [(path.resolve(), ())]
    files = values = 0
    while pending:
        file, chain = pending.pop()
        files += 1
        check_includes(file, chain, files)
        if file not in contents:  # a packaged option is not here, and needs no check
            contents[file] = load(file) if file.is_file() else {}
        values += _values_in(contents[file])
        if values > MOST_VALUES:
            raise UsageError(
                f"{path} and what it includes are past jaxrig's limit of {MOST_VALUES:,} values",
                remedy="shorten the defaults lists",
            )
        for name in _included(file, root, contents[file].get("defaults")):
            if name.stem != "_self_":
                pending.append((name.resolve(), (*chain, file)))


class PresetSource(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return "presets"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        _check_preset(path, Path(self.path))
        return ConfigResult(
            config=OmegaConf.create(load(path)),
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict(text_of(path)),
        )


def search_path(folders: list[Path]) -> str:
    """The override that adds folders of presets to Hydra's search."""
    Plugins.instance().register(PresetSource)
    return "hydra.searchpath=" + spelt([f"{PresetSource.scheme()}://{each}" for each in folders])


def check_references(unresolved: dict[str, Any]) -> None:
    """Follow each ${key} as OmegaConf will, but only count."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), unresolved)]
    references = size = 0
    while pending:
        keys, value = pending.pop()
        pending += [((*keys, key), item) for key, item in _children(value).items()]
        size += len(value) if isinstance(value, str) else 16
        found = _REFERENCE.findall(value) if isinstance(value, str) else []
        references += len(found)
        if references > MOST_REFERENCES or size > 2 * MOST_BYTES:
            raise UsageError(
                f"{'.'.join(keys)} refers to itself, or takes the config past jaxrig's limit of "
                f"{MOST_REFERENCES:,} references and 2 MiB",
                remedy="use fewer ${...}",
            )
        for dots, name in found:
            start = keys[: -len(dots)] if dots else ()
            target_keys = (*start, *re.findall(r"[^.\[\]]+", name))
            target: Any = unresolved if name else None
            for key in target_keys:
                target = _children(target).get(key)
            pending.append((target_keys, target))
