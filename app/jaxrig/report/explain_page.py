"""The offline page of `jaxrig explain`."""

from collections.abc import Mapping
from typing import Any

from jaxrig.report import explain_text, page


def render(result: Mapping[str, Any]) -> str:
    return page.render("explain.html", {**result, "arms": [], "versions": {}}, text=explain_text)
