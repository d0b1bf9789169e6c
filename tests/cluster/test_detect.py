"""What each launcher's variables say. tests/deploy runs the real Slurm and Open MPI."""

import contextlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.cli import interpret
from jaxrig.cluster.detect import detect, left_alone
from jaxrig.util.errors import UsageError
from support import H100, config_of, free_port

LAUNCH = config_of().launch


def variables(text):
    return dict(word.split("=") for word in text.split())


SRUN = variables(
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2 "
    "SLURM_STEP_NODELIST=gpu[07-08] SLURM_PROCID=9 SLURM_NODEID=1 SLURM_JOB_NUM_NODES=2"
)
SBATCH = variables("SLURM_JOB_ID=7 SLURM_NTASKS=16 SLURM_PROCID=0 SLURM_JOB_NUM_NODES=2")
MPIRUN = variables("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=2")
MASTER = variables("MASTER_ADDR=head MASTER_PORT=23456")
TORCHRUN = MASTER | variables(
    "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=1 TORCHELASTIC_RUN_ID=none"
)
KUBEFLOW = MASTER | variables("RANK=1 WORLD_SIZE=16 PET_NNODES=2 PET_NODE_RANK=1")
PMI = variables("PMI_RANK=1 PMI_SIZE=4")
TRAIN_JOB = variables("JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=1 JAX_COORDINATOR_ADDRESS=a-0.a:6000")
JAX_JOB = variables("NUM_PROCESSES=3 PROCESS_ID=0 COORDINATOR_ADDRESS=a-0 COORDINATOR_PORT=6666")


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (SRUN, (16, 9, 2, "gpu07")),
        (SRUN | PMI | MASTER | variables("RANK=0 WORLD_SIZE=2"), (16, 9, 2, "gpu07")),
        (SRUN | MPIRUN | {"OMPI_MCA_orte_hnp_uri": "12.0;tcp://head,b:34911"}, (4, 3, 2, "head")),
        (MPIRUN | {"PMIX_NAMESPACE": "prterun-gpu-07-4242@1"}, (4, 3, 2, "gpu-07")),
        (SRUN | PMI | MASTER | {"MPI_LOCALNRANKS": "4"}, (4, 1, 1, "head")),
        (PMI | MASTER | {"PMI_LOCAL_SIZE": "2"}, (4, 1, 2, "head")),
        (SRUN | TORCHRUN, (8, 5, 2, "head")),
        (KUBEFLOW | TORCHRUN, (8, 5, 2, "head")),
        (KUBEFLOW, (2, 1, 2, "head")),
        (TRAIN_JOB | variables("RANK=0 WORLD_SIZE=1"), (2, 1, 2, "a-0.a")),
        (JAX_JOB, (3, 0, 3, "a-0")),
        (SRUN | TRAIN_JOB, (16, 9, 2, "gpu07")),
        (MASTER | variables("RANK=2 WORLD_SIZE=3"), (3, 2, 3, "head")),
        (MASTER | variables("NODE_RANK=1 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8"), (2, 1, 2, "head")),
        ({"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "head\nb\n"}, (2, 1, 2, "head")),
        ({"SM_HOSTS": '["algo-2","algo-1"]', "SM_CURRENT_HOST": "algo-2"}, (2, 1, 2, "algo-1")),
    ],
)
def test_schedulers_need_no_arguments(environ, expected):
    found = detect(LAUNCH, environ)
    assert (found.launchers, found.index, found.hosts, found.address) == expected
    assert left_alone(LAUNCH, environ) is None


def test_kubeflows_port_is_in_the_address_or_beside_it():
    assert (detect(LAUNCH, TRAIN_JOB).port, detect(LAUNCH, JAX_JOB).port) == (6000, 6666)
    found = detect(LAUNCH, JAX_JOB | {"COORDINATOR_ADDRESS": "[fd00::1]"})
    assert (found.address, found.port) == ("fd00::1", 6666)


def test_sagemakers_file_places_an_image_without_its_toolkit(tmp_path):
    environ = {"SAGEMAKER_BASE_DIR": str(tmp_path)}
    assert detect(LAUNCH, environ).launchers == 1
    resources = tmp_path / "input/config/resourceconfig.json"
    resources.parent.mkdir(parents=True)
    resources.write_text('{"current_host": "algo-2", "hosts": ["algo-1", "algo-2", "algo-3"]}')
    found = detect(LAUNCH, environ)
    assert (found.launchers, found.index, found.address) == (3, 1, "algo-1")
    for damaged in ("", "[]", '{"hosts": ["a", "b"]}', '{"current_host": "c", "hosts": ["a"]}'):
        resources.write_text(damaged)
        with pytest.raises(UsageError, match=r"resourceconfig\.json"):
            detect(LAUNCH, environ)


def test_sagemakers_argument_runs_what_jaxrig_args_says():
    assert interpret(["train", "xla=o1"]) == interpret(["run", "xla=o1"])
    assert interpret(["train"], "bench xla=o1") == interpret(["bench", "xla=o1"])


def test_the_master_port_is_used_unless_torchrun_holds_it():
    assert detect(LAUNCH, KUBEFLOW).port == 23456
    for port in (23456, 25000, 29500):
        assert abs(detect(LAUNCH, TORCHRUN | {"MASTER_PORT": str(port)}).port - port) > 1


@pytest.mark.parametrize(
    ("environ", "warning"),
    [
        (SBATCH, "srun"),
        (SBATCH | {"SLURM_JOB_NUM_NODES": "1"}, None),
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, "srun"),  # salloc's shell
        (SRUN | {"SLURM_PTY_PORT": "1"}, "srun"),
        (SRUN | TORCHRUN | {"JAXRIG_RANK": "3"}, None),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "3"}, None),
        (variables("RANK=0 WORLD_SIZE=1"), None),
        (variables("NODE_RANK=1 WORLD_SIZE=16"), "WORLD_SIZE=16"),
        (TRAIN_JOB | variables("JAX_NUM_PROCESSES=1 JAX_PROCESS_ID=0"), None),
        (variables("JAX_NUM_PROCESSES=2"), "not JAX_PROCESS_ID or JAX_COORDINATOR_ADDRESS"),
        (variables("NUM_PROCESSES=2 PROCESS_ID=1"), "not COORDINATOR_ADDRESS"),
        (variables("NUM_PROCESSES=8"), None),
    ],
)
def test_a_job_stays_on_one_host_and_says_so_where_more_were_meant(environ, warning):
    assert detect(LAUNCH, environ).launchers == 1
    said = left_alone(LAUNCH, environ)
    assert warning in said.text if warning else said is None
    assert left_alone(replace(LAUNCH, nodes=1), environ) is None


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (PMI | {"MPI_LOCALNRANKS": "2"}, "launch.coordinator"),
        (PMI | {"MPI_LOCALNRANKS": "4"}, "mpiexec need launch.coordinator"),
        (MASTER | variables("RANK=2 WORLD_SIZE=2"), "cannot be"),
        (MASTER | variables("RANK=2 WORLD_SIZE=1000000000"), "at most"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1000"}, "at most"),
        (SRUN | {"SLURM_STEP_NUM_NODES": "0"}, "cannot be"),
        (KUBEFLOW | {"PET_NNODES": "1:4"}, "PET_NNODES"),
        (TRAIN_JOB | {"JAX_PROCESS_ID": "2"}, "cannot be"),
        (JAX_JOB | {"COORDINATOR_PORT": "http"}, "COORDINATOR_PORT"),
        ({"SM_HOSTS": "algo-1", "SM_CURRENT_HOST": "algo-1"}, "SM_HOSTS"),
    ],
)
def test_variables_that_make_no_job_are_refused(environ, message):
    with pytest.raises(UsageError, match=message):
        detect(LAUNCH, environ)
    assert detect(replace(LAUNCH, scheduler="none"), environ).launchers == 1


NAMES = sorted({*SRUN, *TORCHRUN, *KUBEFLOW, *JAX_JOB, *PMI, "MPI_LOCALNRANKS", "SM_HOSTS"})


@given(
    st.sampled_from([SRUN, TORCHRUN, KUBEFLOW, JAX_JOB, PMI | MASTER, {"SM_CURRENT_HOST": "1"}]),
    st.dictionaries(st.sampled_from(NAMES), st.text('0129-[]"', max_size=6), max_size=3),
)
def test_any_values_give_a_place_in_a_job_or_a_reason(environ, changes):
    with contextlib.suppress(UsageError):
        found = detect(LAUNCH, environ | changes)
        assert 0 <= found.index < found.launchers >= found.hosts > 0


@pytest.mark.processes
def test_two_kubeflow_pods_become_one_job(cli, host):
    code = """
        from os import environ
        print(*map(environ.get, ["JAXRIG_PROCESSES", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"]))
    """
    script = cli.write("who.py", code)
    pod = TRAIN_JOB | host(H100, H100) | {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}"}
    pods = [cli.start("--", script, **pod | {"JAX_PROCESS_ID": i}) for i in "01"]
    lines = [line for running in pods for line in running.finish().ok().out.splitlines()]
    assert sorted(lines) == [f"[rank {rank}] 4 4 {rank}" for rank in range(4)]


@pytest.mark.processes
def test_env_tells_bound_tasks_from_more_tasks_than_gpus(cli, host):
    four = SRUN | host(*[H100] * 4) | {"SLURM_GPUS_ON_NODE": "4"}
    cli("env", **four).refused("more tasks than GPUs")
    bound = cli("env", **SRUN | host(H100) | {"SLURM_GPUS_ON_NODE": "8"}).ok()
    assert "16 processes" in bound.out
    assert "task 9 of 16, by Slurm" in bound.out
