"""Tables on stdout."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxrig.errors import printable


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells stay text: `xla=[a,b]` is not markup. A pipe gets whole lines."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        grid.add_column(title, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(grid)
