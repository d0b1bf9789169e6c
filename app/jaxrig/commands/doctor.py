"""`jaxrig doctor`: is this host ready; each problem with its remedy."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxrig.commands.invocation import Invocation
from jaxrig.config.overrides import Overrides, single
from jaxrig.hardware import checks, cuda
from jaxrig.hardware.checks import Finding
from jaxrig.job.prepare import prepare
from jaxrig.job.site import Site, check_runnable, hardware, joined, survey
from jaxrig.launch import failure
from jaxrig.launch.launcher import launch
from jaxrig.launch.supervisor import Outcome
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, tell
from jaxrig.util.versions import jaxlib_version

COLLECTIVE = "jaxrig.bench.ceilings:check"
_COLLECTIVE_SECONDS = 180


def _problem(topic: str, error: UsageError) -> Finding:
    details = [
        f"{key.replace('_', ' ')}: {text}" for key, text in error.details.items() if key != "remedy"
    ]
    return Finding("problem", topic, " ".join([*error.cause.split(), *details]), error.remedy)


def _driver(site: Site) -> Iterator[Finding]:
    try:
        check_runnable(site)
    except UsageError as error:
        yield _problem("driver", error)
    else:
        if site.inventory.gpus and not cuda.faulty_cublas(site.inventory):
            text = f"{site.inventory.driver} suits JAX's CUDA {cuda.installed_build()} build"
            yield Finding("ok", "driver", text)


def _folders(site: Site) -> Iterator[Finding]:
    config = site.config
    wanted = {"run_dir": config.run_dir or "outputs", "checkpoint.dir": config.checkpoint.dir}
    wanted["JAXRIG_CACHE_DIR"] = str(paths.cache_dir())
    for key, folder in wanted.items():
        try:
            if folder is not None:
                yield Finding("ok", "folders", f"{paths.writable_dir(folder, key)} is writable")
        except UsageError as error:
            yield _problem("folders", error)


def _flags(site: Site) -> Iterator[Finding]:
    try:
        environment = prepare(site, site.overrides).environment
    except UsageError as error:
        yield _problem("settings", error)
        return
    for note in environment.notes:
        yield Finding("warning", "settings", note, "change it where it is set")
    text = f"XLA in jaxlib {jaxlib_version()} accepts all {len(environment.flags)} flags"
    yield Finding("ok", "settings", text)


def _failed(failed: failure.Failure, devices: int) -> Finding:
    remedy = "`jaxrig run train.steps=1` shows the ranks' output"
    if devices > 1:
        remedy = f"try nccl=no_p2p; {remedy}"
    return Finding("problem", "collective", failed.line, failure.remedy(failed, False) or remedy)


def _cudnn(outcome: Outcome) -> Iterator[Finding]:
    results = [said["result"] for said in outcome.reports.values()]
    faults = [result["cudnn_fault"] for result in results if "cudnn_fault" in result]
    if any(faults):
        fault = next(filter(None, faults))
        yield Finding(
            "problem", "cuDNN", fault, failure.known_remedy(fault) or failure.CUDNN_REMEDY
        )
    elif faults:
        yield Finding("ok", "cuDNN", "its attention agrees with XLA's own")


def _in_ranks(overrides: Overrides) -> Iterator[Finding]:
    try:
        with joined(overrides) as site, tempfile.TemporaryDirectory() as folder:
            job = prepare(site, overrides)
            outcome = launch(
                site, job, COLLECTIVE, Path(folder), echo=False, limit_seconds=_COLLECTIVE_SECONDS
            )
    except UsageError as error:
        yield _problem("collective", error)
        return
    if outcome.stopped_by:
        raise KeyboardInterrupt
    if outcome.failure:
        yield _failed(outcome.failure, job.shape.devices)
        return
    where = f"{job.shape.devices} {job.platform.upper()} devices"
    yield Finding("ok", "collective", f"an all-reduce over {where} gave the right sums")
    yield from _cudnn(outcome)


def _findings(overrides: Overrides) -> Iterator[Finding]:
    environ, site = os.environ, None
    gpus = 1  # where they cannot be counted, the host is still checked as one that has some
    try:
        hardware(overrides, environ)
    except UsageError as error:
        yield _problem("GPUs", error)
    else:
        site = survey(overrides)
        gpus = len(site.inventory.gpus)
        yield from checks.gpus(site.inventory)
        yield from _driver(site)
        yield from site.findings
        yield from _flags(site)
        yield from _folders(site)
    hosts = site.cluster.hosts if site else 1
    yield checks.shared_memory(uses_nccl=gpus * hosts > 1)
    yield checks.memlock(gpus > 0, hosts)
    yield checks.shadowed_libraries(environ, gpus > 0)
    yield checks.proxies(environ)


def _show(finding: Finding) -> Finding:
    tell(f"{finding.level:<8} {finding.topic}: {finding.text}")
    if finding.remedy:
        tell(f"{'':<8} remedy: {finding.remedy}")
    return finding


def main(invocation: Invocation) -> int:
    overrides = single(invocation.overrides)
    problems = [f for f in map(_show, _findings(overrides)) if f.level == "problem"]
    if any(problem.topic in ("GPUs", "driver", "cuBLAS", "settings") for problem in problems):
        _show(Finding("skipped", "collective", "ranks cannot start until the above is fixed"))
    else:
        problems += [f for f in map(_show, _in_ranks(overrides)) if f.level == "problem"]
    tell(f"not ready: {len(problems)} problem{'s' * (len(problems) > 1)}" if problems else "ready")
    return 1 if problems else 0
