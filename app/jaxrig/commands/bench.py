"""`jaxrig bench`: compare settings by running them."""

from jaxrig.bench import comparison, machine, trials
from jaxrig.commands.invocation import Invocation
from jaxrig.config import overrides as words
from jaxrig.job.site import Site, joined
from jaxrig.report import bench_text
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say


def _ceilings(site: Site, invocation: Invocation) -> int:
    if invocation.script:
        raise UsageError("bench.ceilings runs no script", remedy="leave one of them out")
    result = machine.measure(site, invocation.overrides)
    if isinstance(result, int):
        return result
    if invocation.json:
        print(paths.to_json(result))
    else:
        bench_text.show_ceilings(result)
    return 0


def _compare(site: Site, invocation: Invocation) -> int:
    try:
        result = comparison.compare(site, invocation.overrides, invocation.script)
    except trials.Stopped as stop:
        say("stopped; the same command goes on from the finished trials")
        return stop.code
    if site.leads and invocation.json:
        print(paths.to_json(result))
    elif site.leads:
        bench_text.show(result)
    return 0 if result["winner"] else 1


def main(invocation: Invocation) -> int:
    with joined(words.grid(invocation.overrides)[0]) as site:
        if site.config.bench.ceilings:
            return _ceilings(site, invocation)
        return _compare(site, invocation)
