"""Tuned presets: the file that `jaxrig tune` writes, and whether one suits this job."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxrig.config import groups, secrets
from jaxrig.config.overrides import Override, escaped
from jaxrig.config.schema import PRESET_FORMAT, Config
from jaxrig.hardware.inventory import Shape
from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from jaxrig.util.versions import jaxlib_version


def tuned_for(config: Config, shape: Shape, model: str) -> dict[str, Any]:
    """What a tuned result depends on."""
    return {
        "gpu": shape.gpu_name or config.gpu.name,
        "devices": shape.devices,
        "hosts": shape.hosts,
        "jaxlib": jaxlib_version(),
        "model": model,
    }


def changes_since_tuning(config: Config, shape: Shape, model: str) -> Iterator[str]:
    for name, option in config.xla.options.items():
        now = tuned_for(config, shape, model) if option.tuned else {}
        changed = [
            f"{key} {option.tuned[key]} (now {value})"
            for key, value in now.items()
            if option.tuned.get(key, value) != value
        ]
        if changed:
            yield f"xla={name} was tuned for {', '.join(changed)}; it may not be the best here"


def path_for(name: str) -> Path:
    """Checked before the search, so that a winner is never lost for want of a place."""
    if name in groups.options("xla", groups.packaged_dir()):
        raise UsageError(f"xla={name} is a built-in option", remedy="choose another tune.name")
    return paths.writable_dir(paths.presets_dir() / "xla", "JAXRIG_PRESETS") / f"{name}.yaml"


def overrides_section(overrides: Iterable[Override]) -> dict[str, str | None]:
    """Overrides as a preset holds them: each key with its prefix, each value as it was typed."""
    return {override.prefix + override.key: override.value for override in overrides}


class _Quoted(yaml.SafeDumper):
    """OmegaConf reads more as a number than PyYAML does (1e9), so all text is quoted."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[A-Za-z_][\w.]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Quoted.add_representer(str, _Quoted.represent_text)


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and secrets.is_hidden(secrets.hide(name, value))


def write(path: Path, unroll: bool = False, **sections: Mapping[str, Any]) -> Path | None:
    """Secrets are left out. Returns where an earlier preset of that name was moved to."""
    body: dict[str, Any] = {"format": PRESET_FORMAT, "gpu_tuning": False, "unroll": unroll}
    for section, values in sections.items():
        if section != "tuned":  # which only describes
            values = {name: value for name, value in values.items() if not _is_secret(name, value)}
        body[section] = escaped(dict(values))
    earlier = None
    if path.exists():
        names = (path.with_suffix(f".yaml.{number}") for number in range(1, 10**6))
        earlier = path.rename(next(name for name in names if not name.exists()))
    text = yaml.dump(body, Dumper=_Quoted, sort_keys=False, width=1000)
    paths.write_text(path, f"# Written by `jaxrig tune`. Use it with xla={path.stem}.\n{text}")
    return earlier
