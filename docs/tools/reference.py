"""Writes docs/reference.md from the files of conf/ and their comments."""

import re
from pathlib import Path

from jaxrig.config import groups

PAGE = Path(__file__).parents[1] / "reference.md"
OPENING = """\
# Reference of settings

Choose an option as `xla=pipelined`, and set a key as `train.steps=500`.
[Settings](settings.md) says how they combine. An option may change a key's default, as each
`model=` does for `train.seq_len`; `jaxrig run --cfg job` shows the result. A key with no default
below is set by its group's option.

`make docs` writes this page from [`conf/`](../conf), so edit the comments there.
"""
GENERAL = "general"  # the heading of the keys that lie in no section


def cell(text: str) -> str:
    """Text that Markdown would take for a tag, emphasis or a cell's end stays text."""
    spans = text.split("`")
    spans[::2] = [re.sub(r"[<*]", r"\\\g<0>", prose) for prose in spans[::2]]
    return "`".join(spans).replace("|", r"\|")


def section_of(key: groups.Key) -> str:
    section, dot, _ = key.name.partition(".")
    return section if dot else GENERAL


def option_table(group: str) -> list[str]:
    lines = [f"The default is `{group}={groups.default_option(group)}`.", ""]
    lines += ["| Option | Meaning |", "|---|---|"]
    for option in groups.options(group, groups.packaged_dir()):
        file = f"{group}/{option}.yaml"
        meaning = groups.summary(groups.packaged_dir() / file)
        lines.append(f"| [`{group}={option}`](../conf/{file}) | {cell(meaning)} |")
    return [*lines, ""]


def key_table(keys: list[groups.Key]) -> list[str]:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key in keys:
        default = "" if key.default is None else f"`{key.default}`"
        lines.append(f"| `{key.name}` | {default} | {cell(key.meaning)} |")
    return [*lines, ""]


def page() -> str:
    sections: dict[str, list[groups.Key]] = {name: [] for name in (GENERAL, *groups.GROUPS)}
    for key in groups.keys().values():
        sections.setdefault(section_of(key), []).append(key)
    lines = [OPENING, ", ".join(f"[{name}](#{name})" for name in sections), ""]
    for name, keys in sections.items():
        lines += [f"## {name}", ""]
        if name in groups.GROUPS:
            lines += option_table(name)
        if keys:
            lines += key_table(keys)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
