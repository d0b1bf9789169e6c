"""Have Hydra read the user's presets through `user_yaml`, and bound what they expand to.

Files that include each other twice over, and ${...} that refer to each other twice over, double
with each line. Hydra and OmegaConf follow them to the end, so both are counted first.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from jaxrig.config import user_yaml
from jaxrig.config.overrides import MOST_NESTING, spelt
from jaxrig.config.user_yaml import MOST_REFERENCES
from jaxrig.util.errors import UsageError

MOST_INCLUDES = 256  # files behind one option, each counted as often as it is included
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([^${}:,\s]*)")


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
            contents[file] = user_yaml.load(file) if file.is_file() else {}
        values += _values_in(contents[file])
        if values > user_yaml.MOST_VALUES:
            raise UsageError(
                f"{path} and what it includes are past jaxrig's limit of "
                f"{user_yaml.MOST_VALUES:,} values",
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
            config=OmegaConf.create(user_yaml.load(path)),
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict(user_yaml.text_of(path)),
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
        if references > MOST_REFERENCES or size > 2 * user_yaml.MOST_BYTES:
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
