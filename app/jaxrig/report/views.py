"""What all reports share: tables in the terminal, and pages with no script or outside resource."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxrig.util import units
from jaxrig.util.errors import printable


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells stay text: `xla=[a,b]` is not markup. A pipe gets whole lines."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        grid.add_column(title, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(grid)


def advice_rows(advice: Iterable[Mapping[str, str]]) -> list[tuple[str, str]]:
    rows = []
    for each in advice:
        rows += [("advice", each["evidence"]), ("  try", each["remedy"])]
    return rows


def _differences(arms: Sequence[dict[str, Any]]) -> dict[str, list[str | None]]:
    """The flags and variables that are not the same in all arms, with each arm's value."""
    settings = [
        arm["flags"] | {name: value for name, value in arm["env"].items() if name != "XLA_FLAGS"}
        for arm in arms
    ]
    values = {name: [own.get(name) for own in settings] for each in settings for name in each}
    return {name: row for name, row in values.items() if len(set(row)) > 1}


def render(report: str, result: Mapping[str, Any], **more: Any) -> str:
    """Its page sees the report's module as `text`. Jinja escapes every value."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxrig.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(f"{report}.html").render(
        result=result,
        text=sys.modules[f"jaxrig.report.{report}"],
        differences=_differences(result.get("arms", [])),
        units=units,
        **more,
    )
