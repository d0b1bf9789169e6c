"""A plan in the terminal."""

import textwrap
from typing import Any

from jaxrig.report import views
from jaxrig.util.errors import tell

_MOST_ROWS = 8


def show(result: dict[str, Any]) -> None:
    for arm in result["arms"]:
        tell(f"\n{arm['name']}")
        for label, text in views.plan_facts(arm):
            tell(textwrap.fill(f"  {label:<17}{text}", 100, subsequent_indent=" " * 19))
        if arm["error"] or arm["same_program_as"]:
            continue
        if rows := views.collective_rows(arm):
            tell()
            views.table(views.COLLECTIVE_HEADER, rows[:_MOST_ROWS])
            if len(rows) > _MOST_ROWS:
                tell(f"and {len(rows) - _MOST_ROWS} smaller kinds, on the page")
    tell()
    views.table(views.PLAN_HEADER, map(views.plan_row, result["arms"]))
    tell(views.PLAN_NOTICE)
