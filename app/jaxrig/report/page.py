"""HTML pages with no script and no outside resource. Jinja escapes every value."""

from typing import Any

import jinja2

from jaxrig.report import views
from jaxrig.util import units


def render(template: str, result: dict[str, Any], **more: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxrig.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(
        result=result, views=views, units=units, **more
    )


def plan(result: dict[str, Any]) -> str:
    timelines = [line for arm in result["arms"] for line in arm.get("timelines", [])]
    longest = max((span["end"] for line in timelines for span in line["spans"]), default=1.0)
    return render("plan.html", result, longest=longest)


def bench(result: dict[str, Any]) -> str:
    ends = [1.0, *(end for arm in result["arms"] for end in arm["interval"] or ())]
    margin = 0.08 * (max(ends) - min(ends)) or 0.05
    times = [seconds for arm in result["arms"] for seconds in arm["trial_seconds"]]
    return render(
        "bench.html",
        result,
        low=min(ends) - margin,
        high=max(ends) + margin,
        slowest=1.05 * max(times, default=1.0),
    )
