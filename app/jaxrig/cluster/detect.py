"""Which of a job's launchers this one is: from the launch keys, or from the scheduler."""

from collections.abc import Mapping
from dataclasses import replace

from jaxrig.cluster import schedulers
from jaxrig.cluster.launchers import LOOPBACK, RANK_VARIABLE, Cluster, one_per_host, parse_address
from jaxrig.cluster.schedulers import LEFT_OVER, SCHEDULERS, Variables
from jaxrig.config.schema import MOST_DEVICES, MOST_DEVICES_PER_HOST, MOST_HOSTS, LaunchConfig
from jaxrig.hardware.checks import Finding
from jaxrig.util.errors import UsageError


def _by_hand(launch: LaunchConfig, environ: Mapping[str, str]) -> Cluster:
    nodes, rank = launch.nodes or 1, launch.node_rank
    if rank is None and nodes > 1:
        if "JOB_COMPLETION_INDEX" not in environ:  # set by a Kubernetes Indexed Job
            raise UsageError(
                f"launch.nodes={nodes} needs launch.node_rank",
                remedy=f"give each host its own number from 0 to {nodes - 1}",
            )
        rank = Variables(environ).number("JOB_COMPLETION_INDEX")
    if (rank := rank or 0) >= nodes:
        raise UsageError(
            f"launch.node_rank={rank} is outside launch.nodes={nodes}",
            remedy="count from 0, and give every host the same launch.nodes",
        )
    return one_per_host("launch.nodes", nodes, rank, LOOPBACK if nodes == 1 else None)


def _asks_scheduler(launch: LaunchConfig, environ: Mapping[str, str]) -> bool:
    # Inside a rank, these variables belong to the job around this one, or jaxrig has set them.
    return launch.scheduler == "auto" and launch.node_rank is None and RANK_VARIABLE not in environ


def _check_counts(cluster: Cluster) -> None:
    tasks = f"{cluster.launchers} tasks on {cluster.hosts} hosts"
    if cluster.index >= cluster.launchers or not 0 < cluster.hosts <= cluster.launchers:
        raise UsageError(
            f"by {cluster.source}, this is task {cluster.index} of {tasks}, which cannot be",
            remedy=f"tasks count from 0; {LEFT_OVER}",
        )
    most_tasks = min(MOST_DEVICES, cluster.hosts * MOST_DEVICES_PER_HOST)
    if cluster.hosts > MOST_HOSTS or cluster.launchers > most_tasks:
        raise UsageError(
            f"by {cluster.source}, the job has {tasks}",
            remedy=f"use at most {MOST_HOSTS} hosts, {MOST_DEVICES_PER_HOST} tasks on each, "
            f"and {MOST_DEVICES} in all",
        )


def _from_scheduler(environ: Mapping[str, str]) -> Cluster | None:
    for ask in SCHEDULERS:
        if cluster := ask(Variables(environ)):
            _check_counts(cluster)
            return cluster
    return None


def left_alone(launch: LaunchConfig, environ: Mapping[str, str]) -> Finding | None:
    """Where this host would train alone in a job that seems to have more.

    Idle nodes only cost time. Hosts that each train a copy give a wrong result.
    """
    if launch.nodes or not _asks_scheduler(launch, environ) or _from_scheduler(environ):
        return None
    if (nodes := schedulers.slurm_nodes(Variables(environ))) > 1:
        return Finding(
            "warning",
            "hosts",
            f"Slurm gave this job {nodes} nodes, but without srun only this one is used",
            "start it as `srun jaxrig ...`, or ask for launch.nodes=1",
        )
    if hint := schedulers.sign_of_more_hosts(Variables(environ)):
        return Finding(
            "problem",
            "hosts",
            f"{hint}, so it would train alone",
            "set launch.nodes, launch.node_rank and launch.coordinator, or ask for launch.nodes=1",
        )
    return None


def detect(launch: LaunchConfig, environ: Mapping[str, str]) -> Cluster:
    cluster = _from_scheduler(environ) if _asks_scheduler(launch, environ) else None
    if cluster and launch.nodes not in (None, cluster.hosts):
        raise UsageError(
            f"launch.nodes={launch.nodes}, but {cluster.source} gave {cluster.hosts}",
            remedy="leave launch.nodes out, or use launch.scheduler=none",
        )
    cluster = cluster or _by_hand(launch, environ)
    if launch.coordinator is not None:
        address, port = parse_address(launch.coordinator)
        cluster = replace(cluster, address=address, port=port)
    if cluster.address is None and cluster.hosts == 1:
        raise UsageError(
            f"the {cluster.launchers} tasks of {cluster.source} need launch.coordinator",
            remedy="give them a port that no other job here uses, as in localhost:29500",
        )
    if cluster.address is None:
        raise UsageError(
            f"a job on {cluster.hosts} hosts needs launch.coordinator",
            set_by=cluster.source,
            remedy="give every host the address of the first, as in node0:29500",
        )
    return cluster
