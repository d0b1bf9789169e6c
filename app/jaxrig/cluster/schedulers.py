"""A launcher's place in its job, from the variables of whatever started it.

Each scheduler is a function that gives a `Cluster`, or None if the variables are not its own.
One launcher often starts another (mpirun uses srun, which may run torchrun), and the variables of
both are then set. The innermost knows which process this is, so SCHEDULERS has it first.
"""

import json
import math
import re
import socket
import zlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxrig.cluster.launchers import DEFAULT_PORT, LOOPBACK, Cluster, one_per_host, parse_address
from jaxrig.util.errors import UsageError

LEFT_OVER = "if it is left over from another job, use launch.scheduler=none"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps
_TORCHRUN = "torchrun's variables"
_TORCHRUN_ITSELF = "TORCHELASTIC_RUN_ID"  # the platforms that imitate it do not set this
_NODE = ("GROUP_RANK", "PET_NODE_RANK", "NODE_RANK")
_NODES = ("PET_NNODES", "NNODES", "NUM_NODES")


class Variables(dict[str, str]):
    """The environment, as schedulers write it."""

    def has(self, *names: str) -> bool:
        return all(name in self for name in names)

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if self.get(name)), None)

    def number(self, name: str) -> int:
        value = self.get(name, "")
        if not re.fullmatch("[0-9]{1,19}", value):
            raise UsageError(f"the scheduler's {name} is {value!r}, not a number", remedy=LEFT_OVER)
        return int(value)

    def counts_several(self, name: str) -> bool:
        return self.get(name, "") not in ("", "0", "1")

    def hosts(self, tasks: str, tasks_here: str) -> int:
        return math.ceil(self.number(tasks) / max(self.number(tasks_here), 1))


def _job_port(number: int) -> int:
    """An even port below the ephemeral range. JAX's coordinator takes the one after it."""
    return 20000 + 2 * (number % 4500)


def _master_port(env: Variables) -> int:
    name = env.first_set("MASTER_PORT", "PET_MASTER_PORT")
    port = env.number(name) if name else DEFAULT_PORT
    if not 0 < port < 65535:
        raise UsageError(f"{name}={port} is not a port", remedy="use one like 29500")
    if _TORCHRUN_ITSELF not in env:
        return port
    other = _job_port(port)  # torchrun's own store listens on the port that it names
    return other if abs(other - port) > 1 else other + 4


def first_host(node_list: str) -> str:
    """Slurm's `rack[1-2]-gpu[07-09,12],other` gives `rack1-gpu07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _slurm(env: Variables) -> Cluster | None:
    """A step of srun. Unlike SLURM_NTASKS, the step's count is absent from a batch script."""
    if not env.has("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST", "SLURM_PROCID", "SLURM_STEP_ID"):
        return None
    if "SLURM_PTY_PORT" in env:  # srun --pty: the other tasks run no jaxrig
        return None
    job, step = env.number("SLURM_JOB_ID"), env.number("SLURM_STEP_ID")
    hosts = env.number("SLURM_STEP_NUM_NODES")
    if step >= _FIRST_SPECIAL_STEP:
        return None
    return Cluster(
        source="Slurm",
        launchers=env.number("SLURM_STEP_NUM_TASKS"),
        index=env.number("SLURM_PROCID"),
        hosts=hosts,
        host=str(env.number("SLURM_NODEID")),
        address=LOOPBACK if hosts == 1 else first_host(env["SLURM_STEP_NODELIST"]),
        port=_job_port(job * 31 + step),
        job=f"{job}.{step}",
        gpus_granted=env.number("SLURM_GPUS_ON_NODE") if "SLURM_GPUS_ON_NODE" in env else None,
        gpus_per_task="SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", ""),
    )


def slurm_nodes(env: Variables) -> int:
    """Of the whole job. sbatch runs its script on only the first of them."""
    counts = [env.get(name, "") for name in ("SLURM_JOB_NUM_NODES", "SLURM_NNODES")]
    return next((int(count) for count in counts if re.fullmatch("[0-9]{1,9}", count)), 1)


def _mpirun_host(env: Variables) -> str | None:
    """Rank 0 runs there when mpirun is started on the first host of its list."""
    uri = env.get("OMPI_MCA_orte_hnp_uri", "")  # version 4: <job>;tcp://<address>,<address>:<port>
    if found := re.search(r"tcp://([^,:;]+)|tcp6://\[([^,\]]+)", uri):
        return found[1] or found[2]
    namespace = env.get("PMIX_NAMESPACE", "")  # version 5: prterun-<host of mpirun>-<pid>@1
    found = re.fullmatch(r"(?:prterun|mpirun|mpiexec)-(.+)-\d+@\d+", namespace)
    return found[1] if found else None


def _open_mpi(env: Variables) -> Cluster | None:
    if not env.has("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        return None
    hosts = env.hosts("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    job = env.get("PMIX_NAMESPACE", "")
    return Cluster(
        source="Open MPI",
        launchers=env.number("OMPI_COMM_WORLD_SIZE"),
        index=env.number("OMPI_COMM_WORLD_RANK"),
        hosts=hosts,
        host=socket.gethostname(),
        address=LOOPBACK if hosts == 1 else _mpirun_host(env),
        port=_job_port(zlib.crc32(job.encode())),
        job=job,
    )


def _pmi(env: Variables) -> Cluster | None:
    """The mpiexec of MPICH, Intel MPI, MVAPICH or Cray.

    The variables say neither where rank 0 runs nor which job this is. On a default port, the tasks
    of two jobs on one host would join each other, so the user names the address even there.
    """
    if not env.has("PMI_SIZE", "PMI_RANK"):
        return None
    size = hosts = env.number("PMI_SIZE")
    for tasks_here in ("PMI_LOCAL_SIZE", "MPI_LOCALNRANKS"):  # Cray's, and MPICH's own
        if tasks_here in env:
            hosts = env.hosts("PMI_SIZE", tasks_here)
    return Cluster(
        source="MPICH's mpiexec",
        launchers=size,
        index=env.number("PMI_RANK"),
        hosts=hosts,
        host=socket.gethostname(),
        address=LOOPBACK if size == 1 else env.get("MASTER_ADDR") or None,  # a job script's
        port=_master_port(env),
    )


def _mpich_itself(env: Variables) -> Cluster | None:
    """`srun --mpi=pmi2` sets the PMI variables too, and Slurm's own say more."""
    return _pmi(env) if "MPI_LOCALNRANKS" in env else None


def _torchrun_launchers(env: Variables) -> Cluster | None:
    """The same names mean different things. torchrun's RANK and WORLD_SIZE count processes.

    A Kubeflow pod's RANK counts pods, while its WORLD_SIZE may count the processes that torchrun
    would start, so there the variables that count nodes are read first.
    """
    has_rank = env.get("RANK") and env.get("WORLD_SIZE")
    node, nodes = env.first_set(*_NODE), env.first_set(*_NODES)
    hosts_known = env.has("WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if has_rank and "LOCAL_RANK" in env:
        size = env.number("WORLD_SIZE")
        # The second is a guess, until the launchers meet and compare hosts.
        hosts = env.hosts("WORLD_SIZE", "LOCAL_WORLD_SIZE") if hosts_known else size
        host = env[node] if node else socket.gethostname()
        return Cluster(launchers=size, index=env.number("RANK"), hosts=hosts, host=host)
    if node and nodes:
        return one_per_host(_TORCHRUN, env.number(nodes), env.number(node))
    if node and hosts_known:
        hosts = env.hosts("WORLD_SIZE", "LOCAL_WORLD_SIZE")
        return one_per_host(_TORCHRUN, hosts, env.number(node))
    if has_rank:
        return one_per_host(_TORCHRUN, env.number("WORLD_SIZE"), env.number("RANK"))
    return None


def _torchrun(env: Variables) -> Cluster | None:
    """And the platforms that set its variables: Kubeflow's PyTorch jobs, Volcano, Azure ML."""
    cluster = _torchrun_launchers(env)
    if cluster is None or cluster.launchers == 1:  # many images set RANK=0 and WORLD_SIZE=1
        return None
    address = env.get("MASTER_ADDR") or env.get("PET_MASTER_ADDR") or None
    return replace(cluster, source=_TORCHRUN, address=address, port=_master_port(env))


def _torchrun_itself(env: Variables) -> Cluster | None:
    return _torchrun(env) if _TORCHRUN_ITSELF in env else None


class _KubeflowJob(NamedTuple):
    """Each kind counts a pod as one JAX process, and here it is a host."""

    source: str
    size: str
    rank: str
    address: str  # a TrainJob's includes the port
    port: str


_NAMES = ("NUM_PROCESSES", "PROCESS_ID", "COORDINATOR_ADDRESS", "COORDINATOR_PORT")
_TRAIN_JOB = _KubeflowJob("Kubeflow's TrainJob", *(f"JAX_{name}" for name in _NAMES))
_JAX_JOB = _KubeflowJob("Kubeflow's JAXJob", *_NAMES)


def _kubeflow_coordinator(env: Variables, job: _KubeflowJob) -> tuple[str, int]:
    text, set_by = env[job.address], job.address
    has_port = ":" in text.rpartition("]")[2]  # an IPv6 address has colons inside its brackets
    if env.get(job.port) and not has_port:
        text, set_by = f"{text}:{env[job.port]}", f"{job.address} and {job.port}"
    try:
        return parse_address(text)
    except UsageError:
        cause = f"the scheduler's coordinator is {text!r}, not a host and a port"
        raise UsageError(cause, set_by=set_by, remedy=LEFT_OVER) from None


def _kubeflow(env: Variables) -> Cluster | None:
    for job in (_TRAIN_JOB, _JAX_JOB):
        if env.get(job.rank) and env.get(job.address) and env.counts_several(job.size):
            cluster = one_per_host(job.source, env.number(job.size), env.number(job.rank))
            address, port = _kubeflow_coordinator(env, job)
            return replace(cluster, address=address, port=port)
    return None


def _skypilot(env: Variables) -> Cluster | None:
    addresses = env.get("SKYPILOT_NODE_IPS", "").split()  # the head node first
    if "SKYPILOT_NODE_RANK" not in env or len(addresses) < 2:
        return None
    return one_per_host("SkyPilot", len(addresses), env.number("SKYPILOT_NODE_RANK"), addresses[0])


def _among_instances(hosts: list[str], host: str) -> Cluster | None:
    hosts = sorted(hosts)
    index = hosts.index(host)
    return one_per_host("SageMaker", len(hosts), index, hosts[0]) if len(hosts) > 1 else None


def _sagemaker(env: Variables) -> Cluster | None:
    """It describes the job in a file. The variables come from a toolkit in its own images."""
    if env.has("SM_HOSTS", "SM_CURRENT_HOST"):
        hosts, host = env["SM_HOSTS"], env["SM_CURRENT_HOST"]
        try:
            return _among_instances(json.loads(hosts), host)
        except (ValueError, TypeError):
            cause = f"SageMaker's SM_HOSTS is {hosts!r}, not a list with {host!r}"
            raise UsageError(cause, remedy=LEFT_OVER) from None
    path = Path(env.get("SAGEMAKER_BASE_DIR") or "/opt/ml", "input/config/resourceconfig.json")
    try:
        resources = json.loads(path.read_bytes())
        return _among_instances(resources["hosts"], resources["current_host"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(
            f"cannot read SageMaker's {path}: {error.strerror}",
            remedy="run as a user who may read it; outside SageMaker, use launch.scheduler=none",
        ) from None
    except (ValueError, TypeError, KeyError):
        cause = f"SageMaker's {path} does not list `hosts` with `current_host` among them"
        raise UsageError(cause, remedy=LEFT_OVER) from None


SCHEDULERS = (
    _torchrun_itself,
    _open_mpi,
    _mpich_itself,
    _slurm,
    _pmi,
    _torchrun,
    _kubeflow,
    _skypilot,
    _sagemaker,
)


def sign_of_more_hosts(env: Variables) -> str | None:
    """What hints at a larger job, where the variables are too few to join it."""
    for name in ("WORLD_SIZE", *_NODES):
        if env.counts_several(name):
            return f"{name}={env[name]} is set, but not which of them this host is"
    for job in (_TRAIN_JOB, _JAX_JOB):
        missing = [name for name in (job.rank, job.address) if not env.get(name)]
        if job is _JAX_JOB and len(missing) == 2:  # NUM_PROCESSES alone may count anything
            continue
        if missing and env.counts_several(job.size):
            return f"{job.size}={env[job.size]} is set, but not {' or '.join(missing)}"
    return None
