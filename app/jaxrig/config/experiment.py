"""`--config-name`: an experiment file, or a run's own config.yaml, as overrides.

As overrides, they reach every command by the path that the command line takes, and lose to it key
by key. A run's config.yaml holds each group's option written out, and that text is used, not the
option of that name today: the preset may have changed or gone since.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrig.config import groups, secrets, user_yaml
from jaxrig.config.overrides import Filed, Override, Overrides, escaped, merged, spelt
from jaxrig.config.user_yaml import check_includes
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, closest

RUN_CONFIG = "config.yaml"
# A run writes the first where a user's own file has the usual name.
_RUN_CONFIGS = (f"jaxrig-{RUN_CONFIG}", RUN_CONFIG)


@dataclass(frozen=True)
class Experiment:
    overrides: Overrides = ()
    script: tuple[str, ...] = ()
    run_dir: str | None = None  # of the run whose config.yaml it is


def find(name: str, folder: str | None = None) -> Path:
    """Hydra's `--config-name` leaves `.yaml` out. A run folder stands for its config.yaml."""
    roots = [Path(), Path("conf"), paths.presets_dir()]
    if folder is not None:
        roots = [Path(folder).expanduser()]
    for root in roots:
        stem = root / Path(name).expanduser()
        in_folder = (stem / file for file in _RUN_CONFIGS)
        for path in (stem, Path(f"{stem}.yaml"), Path(f"{stem}.yml"), *in_folder):
            if path.is_file():
                return path
    nearby = [path.stem for root in roots for path in root.glob("*.y*ml")]
    raise UsageError(
        f"there is no config file {name} in {', '.join(map(str, roots))}",
        closest=closest(Path(name).stem, nearby),
        remedy="give --config-name the path of a YAML file, or of a run folder",
    )


def of_values(tree: dict[str, Any], file: str | None, keys: tuple[str, ...] = ()) -> Overrides:
    """One override for each value. A top-level name may have dots, as on the command line."""
    found: list[Override] = []
    for name, value in tree.items():
        path = (*keys, name) if keys else tuple(name.lstrip("+").split("."))
        key = ".".join(path)
        if key in groups.GROUPS and isinstance(value, str | list):  # xla: pipelined
            option = f"[{','.join(map(str, value))}]" if isinstance(value, list) else value
            found.append(Override(key, option, filed=Filed(file)))
        elif isinstance(value, dict) and value:
            found += of_values(value, file, path)
        elif value not in (None, {}) or not groups.is_section(key):  # not an empty heading
            if path[0] != "workload" and path[-2:-1] == ("env",) and "${" not in str(value):
                value = secrets.hidden_data(path[-1], value)
            found.append(Override(key, spelt(value), "++", Filed(file, path, value)))
    return tuple(found)


def _is_whole_config(data: dict[str, Any]) -> bool:
    """As a run writes it, and as `--cfg job` prints it."""
    sections = [data.get(group) for group in groups.GROUPS if group not in groups.COMBINED]
    return all(isinstance(section, dict) for section in sections) and "options" in data["xla"]


def _option_name(group: str, section: dict[str, Any]) -> str:
    """Only for people, but for `gpu`, which is held against the host's GPUs."""
    if group in groups.LAYERED:
        names = list(section.get("options") or {})
        return names[0] if len(names) == 1 else f"[{','.join(names)}]"
    name = section.get("matmul") or section.get("name") or section.get("fill")
    return str(name or groups.default_option(group))


def _combined_option(section: dict[str, Any], group: str, path: Path) -> Overrides:
    """Takes the switches out of the section. Each has an option of its name.

    As a choice of options, they give way to another on the command line.
    """
    names = groups.options(group, groups.packaged_dir())
    switches = {name: section.pop(name) for name in names if isinstance(section.get(name), bool)}
    chosen = [name for name in switches if switches[name]]
    for name in chosen:  # one that such an option sets was turned off on purpose
        section |= {
            key: False for key in groups.packaged(f"{group}/{name}") if switches.get(key) is False
        }
    return of_values({group: chosen}, str(path)) if chosen else ()


def _of_whole_config(data: dict[str, Any], path: Path) -> Overrides:
    data = escaped(data)
    earlier = data.get("run_dir")
    if path.name in _RUN_CONFIGS or (
        isinstance(earlier, str) and Path(earlier, RUN_CONFIG).exists()
    ):
        data.pop("run_dir", None)  # the repeat must not overwrite what it repeats
    written_out: list[Override] = []
    for group in groups.GROUPS:
        if group in groups.COMBINED:
            written_out += _combined_option(data.get(group) or {}, group, path)
            continue
        section = data.pop(group)
        name = _option_name(group, section)
        if group in groups.LAYERED:  # xla.flags is no part of an option
            data[group] = {key: value for key, value in section.items() if key != "options"}
            section = {"options": section.get("options")}
        written_out.append(Override(group, name, filed=Filed(str(path), (group,), section)))
    return (*written_out, *of_values(data, str(path)))


def _of_defaults_entry(entry: dict[str, Any], path: Path, file: str) -> Iterator[Override]:
    for name, option in entry.items():
        group = name.rpartition(" ")[2].lstrip("/")  # `override /xla` is xla
        if group not in groups.GROUPS or not isinstance(option, str | list):
            raise UsageError(
                f"the defaults of {path} have `{name}: {spelt(option)}`, which is no option",
                closest=closest(group, groups.GROUPS),
                remedy=f"write `- group: option`, for a group of {', '.join(groups.GROUPS)}",
            )
        yield from of_values({group: option}, file)


def _of_file(path: Path, chain: tuple[Path, ...], read: list[Path], file: str) -> Experiment:
    read.append(path)
    check_includes(path.resolve(), chain, len(read))
    data = user_yaml.load(path)
    script, defaults = data.pop("script", None) or [], data.pop("defaults", None) or []
    if not isinstance(script, list) or not isinstance(defaults, list):
        raise UsageError(
            f"`defaults` and `script` must be lists in {path}", remedy="start each entry with `- `"
        )
    if "hydra" in data:
        raise UsageError(
            f"{path} has a `hydra` section, which jaxrig does not read",
            remedy="remove it; run_dir names the folder of results",
        )
    whole = _is_whole_config(data)
    overrides: Overrides = ()
    for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if isinstance(entry, dict):
            more = tuple(_of_defaults_entry(entry, path, file))
        elif entry == "_self_":
            more = _of_whole_config(data, path) if whole else of_values(data, file)
        elif entry in ("config", "/config") and not (path.parent / RUN_CONFIG).is_file():
            continue  # jaxrig's own, which lies under every experiment
        else:
            base = find(str(entry), str(path.parent))
            included = _of_file(base, (*chain, path.resolve()), read, file)
            more, script = included.overrides, script or list(included.script)
        overrides = merged(overrides, more)
    run_dir = str(path.parent) if whole and path.name in _RUN_CONFIGS else None
    return Experiment(overrides, tuple(map(str, script)), run_dir)


def load(name: str | None, folder: str | None) -> Experiment:
    """What --config-name and --config-path stand for. Options beside the file can be chosen."""
    root = Path(folder or ".").expanduser()
    if not root.is_dir():
        raise UsageError(f"there is no folder {folder}", remedy="check --config-path")
    if name in (None, "config") and not (root / RUN_CONFIG).is_file():  # jaxrig's own
        groups.search_also(root if folder else None)
        return Experiment()
    path = find(name or "config", folder)
    if path.resolve() == (groups.packaged_dir() / RUN_CONFIG).resolve():
        return Experiment()
    groups.search_also(root if folder else path.parent)
    return _of_file(path, (), [], str(path))
