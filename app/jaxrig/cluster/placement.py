"""Which ranks this launcher starts, and the devices of each. Pure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxrig.config.schema import MOST_DEVICES, MOST_DEVICES_PER_HOST, LaunchConfig
from jaxrig.util.errors import UsageError

CPU_RANKS = 2


@dataclass(frozen=True)
class Member:
    """What a launcher tells the others about itself."""

    host: str
    gpus: tuple[str, ...]  # the UUIDs that it sees; none on CPU
    traits: tuple[tuple[int | None, ...], ...] = ()  # `Gpu.cache_traits` of each of them


@dataclass(frozen=True, kw_only=True)
class Placement:
    hosts: int
    per_host: int  # devices
    processes: int  # of the whole job
    first_rank: int
    visible: tuple[str, ...]  # the one GPU list that all ranks of this launcher get
    devices: tuple[tuple[int, ...], ...]  # for each rank of this launcher, positions in that list


@dataclass(frozen=True)
class _Share:
    """A launcher's GPU list, and its own positions in that list."""

    visible: tuple[str, ...]
    own: range


def _gpus_each(gpus: int, tasks: int, launch: LaunchConfig) -> int:
    """For tasks that see the same GPUs."""
    each, spare = divmod(gpus, tasks)
    if each == 0 or (spare and launch.processes is None):
        raise UsageError(
            f"{tasks} tasks on one host cannot share {gpus} GPUs evenly"
            + (": there are more tasks than GPUs" if each == 0 else ""),
            remedy="start one task per host, or one per GPU",
        )
    if launch.processes is not None and launch.processes > each:
        raise UsageError(
            f"launch.processes={launch.processes}, but there are only {each} GPUs to use",
            remedy=f"a GPU takes one process: use {each} or fewer, or leave it out",
        )
    return launch.processes or each


def _shares(tasks: Mapping[int, Member], launch: LaunchConfig) -> dict[int, _Share]:
    """Of the launchers of one host. Those that see the same GPUs split them."""
    sharers: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, member in tasks.items():
        sharers[member.gpus].append(index)
    listed = [gpu for gpus in sharers for gpu in gpus]
    if len(set(listed)) < len(listed):
        raise UsageError(
            "tasks on one host have overlapping but different GPU lists",
            remedy="give each task its own GPUs, or all of them the same list",
        )
    shares: dict[int, _Share] = {}
    for gpus, indices in sharers.items():
        if not gpus:
            cpu_ranks = launch.processes or (CPU_RANKS if len(tasks) == 1 else 1)
            shares |= dict.fromkeys(indices, _Share((), range(cpu_ranks)))
            continue
        each = _gpus_each(len(gpus), len(indices), launch)
        visible = gpus[: each * len(indices)]
        for position, index in enumerate(indices):
            shares[index] = _Share(visible, range(position * each, (position + 1) * each))
    return shares


def _check_size(hosts: int, per_host: int) -> None:
    if per_host > MOST_DEVICES_PER_HOST or hosts * per_host > MOST_DEVICES:
        raise UsageError(
            f"the job would have {hosts * per_host} devices, {per_host} on each host",
            remedy=f"use at most {MOST_DEVICES}, and {MOST_DEVICES_PER_HOST} on a host: "
            "lower launch.processes or the number of tasks",
        )


def place(members: Sequence[Member], index: int, launch: LaunchConfig) -> Placement:
    hosts: dict[str, dict[int, Member]] = defaultdict(dict)
    for position, member in enumerate(members):
        hosts[member.host][position] = member
    shares: dict[int, _Share] = {}
    for tasks in hosts.values():
        shares |= _shares(tasks, launch)
    counts = {host: sum(len(shares[i].own) for i in tasks) for host, tasks in hosts.items()}
    if len(set(counts.values())) > 1 or len({len(share.own) for share in shares.values()}) > 1:
        listing = ", ".join(f"node {host} has {count}" for host, count in counts.items())
        raise UsageError(
            f"the hosts differ in their number of devices: {listing}",
            remedy="even them out with CUDA_VISIBLE_DEVICES or launch.processes",
        )
    per_host = counts[members[index].host]
    _check_size(len(hosts), per_host)
    own = shares[index].own
    devices = (tuple(own),) if launch.mode == "per_node" else tuple((i,) for i in own)
    # The ranks of a host are consecutive even where the scheduler deals tasks round the hosts.
    order = [position for tasks in hosts.values() for position in tasks]
    return Placement(
        hosts=len(hosts),
        per_host=per_host,
        processes=len(members) * len(devices),
        first_rank=order.index(index) * len(devices),
        visible=shares[index].visible,
        devices=devices,
    )
