"""Where a command runs: this host's GPUs, and the other launchers of the job."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from jaxrig.cluster import rendezvous
from jaxrig.cluster.detect import detect, left_alone
from jaxrig.cluster.launchers import Cluster
from jaxrig.cluster.peers import Peers
from jaxrig.cluster.placement import Member
from jaxrig.config import groups
from jaxrig.config.compose import chosen, compose
from jaxrig.config.overrides import Overrides, value_of
from jaxrig.config.schema import Config
from jaxrig.hardware import catalog, cuda, nvml
from jaxrig.hardware.checks import Finding
from jaxrig.hardware.inventory import Inventory, usable
from jaxrig.util.errors import UsageError, say, warn

PLATFORM_VARIABLE = "JAXRIG_PLATFORM"  # Compose sets it: gpu never falls back, cpu never looks
_ASSUMED_MEMORY_BYTES = 80 * 2**30


@dataclass(frozen=True, kw_only=True)
class Site:
    environ: Mapping[str, str]
    inventory: Inventory
    generation: str
    overrides: Overrides
    config: Config
    cluster: Cluster
    members: tuple[Member, ...]
    peers: Peers
    findings: tuple[Finding, ...] = ()  # a problem among them stops a job, but not `env`

    @property
    def gpus_absent(self) -> bool:
        """A generation was asked for on a machine without a GPU."""
        return self.generation != "cpu" and not self.inventory.gpus

    @property
    def leads(self) -> bool:
        """Whether this launcher writes the results."""
        return self.cluster.index == 0

    def compose(self, overrides: Overrides) -> Config:
        if overrides == self.overrides:
            return self.config
        if value_of(overrides, "gpu") != value_of(self.overrides, "gpu"):
            raise UsageError("gpu= cannot differ between arms", remedy="run them one after another")
        return _compose(overrides, self.generation, self.inventory)


def _compose(overrides: Overrides, generation: str, inventory: Inventory) -> Config:
    memory = inventory.gpus[0].memory_bytes if inventory.gpus else _ASSUMED_MEMORY_BYTES
    return compose(overrides, generation, memory)


def hardware(overrides: Overrides, environ: Mapping[str, str]) -> tuple[Inventory, str]:
    """The GPUs to use, and the `gpu` option for them."""
    asked, platform = chosen(overrides, "gpu"), environ.get(PLATFORM_VARIABLE)
    if asked != "auto":
        groups.check_option("gpu", asked)
    if asked == "cpu" or (asked == "auto" and platform == "cpu"):
        return Inventory(), "cpu"
    inventory = usable(nvml.detect(), environ)
    detected = inventory.gpus[0].generation if inventory.gpus else "cpu"
    assert detected is not None
    if asked == "auto" and detected == "cpu" and platform == "gpu":
        raise UsageError(
            "this container has no NVIDIA driver",
            remedy="install the NVIDIA Container Toolkit, or run: docker compose up cpu",
        )
    if inventory.gpus:  # so that a mistake in the user's catalog shows before any rank starts
        catalog.identify(inventory.gpus[0].name)
    notes = inventory.notes
    if asked not in ("auto", detected) and inventory.gpus:
        notes += (f"gpu={asked} is used on {inventory.gpus[0].name}, which is {detected}",)
    elif detected == "future":
        notes += (f"{inventory.gpus[0].name} is newer than jaxrig knows; settings are cautious",)
    return replace(inventory, notes=notes), detected if asked == "auto" else asked


def _member(host: str, inventory: Inventory) -> Member:
    gpus = inventory.gpus
    return Member(host, tuple(gpu.uuid for gpu in gpus), tuple(gpu.cache_traits for gpu in gpus))


def _bound_per_task(cluster: Cluster, inventory: Inventory, tasks: int) -> bool:
    """Whether the host's other tasks have GPUs that this one cannot see, or there are too few."""
    seen = len(inventory.gpus)
    if not 0 < seen < tasks:
        return False
    on_host = cluster.gpus_granted or seen + inventory.hidden
    return cluster.gpus_per_task or on_host >= seen * tasks


def _assumed_members(cluster: Cluster, inventory: Inventory) -> tuple[Member, ...]:
    """The launchers of the job, before they have met: each is taken to be like this one."""
    tasks_per_host = max(cluster.launchers // cluster.hosts, 1)
    bound_per_task = _bound_per_task(cluster, inventory, tasks_per_host)
    members = []
    for index in range(cluster.launchers):
        member = _member(str(index // tasks_per_host), inventory)
        if bound_per_task and index != cluster.index:  # it then has GPUs that we do not see
            member = replace(member, gpus=tuple(f"{index}{uuid}" for uuid in member.gpus))
        members.append(member)
    return tuple(members)


def _introduce(peers: Peers, own: Member) -> tuple[Member, ...]:
    """Every launcher's account of itself. JSON turns tuples into lists on the way."""
    return tuple(
        Member(host, tuple(gpus), tuple(map(tuple, traits)))
        for host, gpus, traits in peers.exchange([own.host, own.gpus, own.traits])
    )


def _findings(
    inventory: Inventory, config: Config, environ: Mapping[str, str]
) -> Iterator[Finding]:
    if fault := cuda.faulty_cublas(inventory):
        yield fault
    if alone := left_alone(config.launch, environ):
        yield alone


def _warn_of(site: Site) -> None:
    for note in site.inventory.notes:
        warn(note)
    for finding in site.findings:
        warn(f"{finding.text}: {finding.remedy}")


def announce(site: Site, show: Callable[[str], None] = say) -> None:
    """For a command that does not meet the other launchers: its place, and the warnings."""
    cluster = site.cluster
    if cluster.launchers > 1:
        show(f"task {cluster.index} of {cluster.launchers}, by {cluster.source}")
    _warn_of(site)


def survey(overrides: Overrides) -> Site:
    """This host alone. The other launchers of a job are taken to be like this one."""
    environ = dict(os.environ)
    inventory, generation = hardware(overrides, environ)
    config = _compose(overrides, generation, inventory)
    cluster = detect(config.launch, environ)
    return Site(
        environ=environ,
        inventory=inventory,
        generation=generation,
        overrides=overrides,
        config=config,
        cluster=cluster,
        members=_assumed_members(cluster, inventory),
        peers=rendezvous.alone(),
        findings=tuple(_findings(inventory, config, environ)),
    )


def check_runnable(site: Site) -> None:
    if site.gpus_absent:
        raise UsageError(
            f"gpu={site.generation}, but this host has no NVIDIA GPU",
            remedy="see its settings with `jaxrig env`, or compile for it with `jaxrig plan`",
        )
    if site.inventory.gpus:
        cuda.check_build(site.inventory, cuda.require_build("a GPU run"))


@contextlib.contextmanager
def joined(overrides: Overrides) -> Iterator[Site]:
    """This host, ready to start ranks and connected to the other launchers."""
    site = survey(overrides)
    for finding in site.findings:
        if finding.level == "problem":
            raise UsageError(finding.text, remedy=finding.remedy)
    _warn_of(site)
    peers = rendezvous.meet(site.cluster, site.config.launch)
    reason, code = "it finished", 1
    try:
        check_runnable(site)
        members = _introduce(peers, _member(site.cluster.host, site.inventory))
        seen = {
            gpu for member in members if member.host == site.cluster.host for gpu in member.gpus
        }
        if seen and len(seen) < (site.cluster.gpus_granted or 0):
            warn(
                f"{site.cluster.source} granted {site.cluster.gpus_granted} GPUs on this host, "
                f"but its tasks see {len(seen)}: start one task per GPU, or drop the GPU binding"
            )
        yield replace(site, peers=peers, members=members)
    except BaseException as error:
        reason, code = str(error) or "it was stopped", 2 if isinstance(error, UsageError) else 1
        raise
    finally:
        peers.close(reason, code)
