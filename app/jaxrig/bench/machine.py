"""The launcher's side of `bench.ceilings`. The ranks run `ceilings.py`."""

from typing import Any

from jaxrig.bench import folders, results
from jaxrig.config import overrides as words
from jaxrig.config.overrides import Overrides
from jaxrig.config.schema import PRECISIONS
from jaxrig.hardware.inventory import abilities
from jaxrig.job import files, record
from jaxrig.job.prepare import prepare
from jaxrig.job.site import Site
from jaxrig.launch import failure
from jaxrig.launch.launcher import launch, shared_run_dir
from jaxrig.report.bench import CeilingsResult
from jaxrig.util import paths
from jaxrig.util.errors import say, warn
from jaxrig.util.versions import versions

CEILINGS = "jaxrig.bench.ceilings:measure"
_FP8 = PRECISIONS["fp8"].dtype


def measure(site: Site, overrides: Overrides) -> CeilingsResult | int:
    """The result, or the exit code of a launch that gave none."""
    job = prepare(site, words.single(overrides))
    folder = shared_run_dir(site, "ceilings")
    folders.refuse_others(folder, "ceilings.json", [])
    if not (folder / "ceilings.json").exists():
        files.check(folder, trains=False)
    limit = job.config.bench.timeout_seconds
    outcome = launch(site, job, CEILINGS, folder, echo=False, limit_seconds=limit)
    if outcome.stopped_by:
        return 128 + outcome.stopped_by
    if outcome.failure:
        say(failure.report(outcome.failure, False))
        return outcome.failure.code
    if not site.leads:
        return 0

    def slowest(table: str, rate: str) -> list[dict[str, Any]]:
        ranks = [said["result"][table] for said in outcome.reports.values()]
        return [min(rows, key=lambda row: row[rate]) for rows in zip(*ranks, strict=True)]

    result: CeilingsResult = {
        "format": results.BENCH_FORMAT,
        "platform": job.platform,
        "hardware": record.hardware(site, job),
        "versions": versions(),
        "env": job.environment.values(),
        "matmuls": slowest("matmuls", "tflops"),
        "collectives": slowest("collectives", "bus_gb_per_second"),
    }
    measured = {row["dtype"] for row in result["matmuls"]}
    if "fp8" in abilities(job.config.gpu.name).matmul_units and _FP8 not in measured:
        warn("XLA did not run the FP8 matmul as FP8, so it has no row")
    paths.write_json(folder / "ceilings.json", result)
    say(f"results: {folder}")
    return result
