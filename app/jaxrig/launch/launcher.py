"""The one way in which `run`, `bench`, `tune` and `doctor` start ranks."""

from dataclasses import asdict, replace
from pathlib import Path

from jaxrig.cluster import rendezvous
from jaxrig.cluster.launchers import LOOPBACK
from jaxrig.cluster.peers import agree
from jaxrig.job import files
from jaxrig.job.ranks import fingerprint, rank_environ, rank_specs
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site
from jaxrig.launch.failure import Failure
from jaxrig.launch.supervisor import OnEvent, Outcome, Supervisor
from jaxrig.util import folders, paths

_RESULTS = {
    "bench": ("setup.json", "bench.json", "bench.csv", "bench.html"),
    "tune": ("tune.json",),
    "ceilings": ("ceilings.json",),
}


def own_run_dir(name: str | None, kind: str) -> Path:
    """The named folder or a new one, which no other job may write to meanwhile."""
    folder = paths.writable_dir(name or paths.new_run_dir(kind), "run_dir")
    folders.claim_run_dir(folder)
    return folder


def shared_run_dir(site: Site, kind: str) -> Path:
    """The folder for results. Launcher 0 names a new one, and claims it for all."""
    name, fresh = site.config.run_dir, None
    if site.leads:
        folder = own_run_dir(name, kind)
        if not name:
            fresh = str(folder.relative_to(Path.cwd()))
        files.check_results(folder, *_RESULTS.get(kind, ()))
    fresh = site.peers.first(fresh)
    return paths.writable_dir(name or fresh or Path("outputs", kind), "run_dir")


def _coordinator_port(site: Site) -> int:
    if not site.leads:
        return 0
    if site.cluster.launchers == 1:
        return rendezvous.free_port(LOOPBACK)
    assert site.cluster.address is not None
    return rendezvous.free_port(rendezvous.bind_host(site.cluster.address), site.cluster.port + 1)


def launch(
    site: Site,
    job: Job,
    task: str,
    run_dir: Path,
    *,
    on_event: OnEvent = lambda rank, event: None,
    echo: bool = True,
    limit_seconds: float | None = None,
    restart: int = 0,
) -> Outcome:
    """Run the job's script, or else `task`, to its end. All launchers get the same outcome."""
    task = "" if job.script else task
    if site.cluster.launchers > 1:
        site.peers.notices()  # what is left of an earlier launch
        agree(site.peers, fingerprint(job, task))
        assert site.cluster.address is not None
        address = rendezvous.coordinator_address(site.cluster.address, site.peers)
        site = replace(site, cluster=replace(site.cluster, address=address))
    specs = rank_specs(site, job, task, run_dir, site.peers.first(_coordinator_port(site)))
    supervisor = Supervisor(job.config.launch, site.peers, on_event, echo, limit_seconds)
    outcomes = site.peers.exchange(
        asdict(supervisor.run([(spec, rank_environ(site, job, spec, restart)) for spec in specs]))
    )
    failures = [Failure(**outcome["failure"]) for outcome in outcomes if outcome["failure"]]
    stopped_by = next((o["stopped_by"] for o in outcomes if o["stopped_by"]), None)
    first = min(failures, key=lambda failure: failure.time, default=None)
    if first and first.rank not in [spec.rank for spec in specs]:  # on another host's terminal
        first = replace(first, shown=False)
    return Outcome(
        failure=first,
        stopped_by=stopped_by,
        reports={int(rank): said for o in outcomes for rank, said in o["reports"].items()},
        seconds=max(outcome["seconds"] for outcome in outcomes),
    )
