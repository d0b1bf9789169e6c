"""Under a real mpirun and a real one-node Slurm, on loopback: `make test-schedulers`, as root.

JAXRIG_TEST_MPIRUN lists the mpirun programs to try, separated by colons.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import EXAMPLE, H100, ROOT, free_port, losses, wait_for

pytestmark = pytest.mark.scheduler
JOB = (EXAMPLE, "train.steps=3", "checkpoint.save=false")
WHO = """
from os import environ
print(environ["JAXRIG_PROCESSES"], len(environ["CUDA_VISIBLE_DEVICES"].split(",")))
"""
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=test Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory(prefix="slurm") as name:
        folder = Path(name)
        folder.chmod(0o755)
        host = socket.gethostname().split(".")[0]
        ports = {"controller": free_port(), "node": free_port()}
        (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=folder, **ports))
        for index in (0, 1):
            (folder / f"nvidia{index}").symlink_to("/dev/null" if index else "/dev/zero")
        (folder / "gres.conf").write_text(
            f"Name=gpu File={folder}/nvidia[0-1] Flags=nvidia_gpu_env\n"
        )
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        environ = {"SLURM_CONF": str(folder / "slurm.conf")}
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons = [
            subprocess.Popen(
                ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
            )
        ]
        try:
            wait_for((folder / "munge.socket").exists, 10)
            daemons += [
                subprocess.Popen([d, "-D"], env=os.environ | environ)
                for d in ("slurmctld", "slurmd")
            ]
            sinfo = ["sinfo", "--noheader", "--format=%t"]
            wait_for(
                lambda: (
                    subprocess.run(sinfo, env=os.environ | environ, capture_output=True).stdout
                    == b"idle\n"
                ),
                60,
            )
            yield environ
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture(scope="module")
def expected(shared_cli):
    shared_cli(*JOB, "run_dir=out").ok()
    return losses(shared_cli.folder / "out")


def assert_trained_once_on_two_ranks(cli, expected):
    (run_dir,) = cli.folder.glob("outputs/run-*")
    assert cli.read(run_dir / "summary.json")["processes"] == len(list(run_dir.glob("*.log"))) == 2
    assert losses(run_dir) == expected


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("mpirun", os.environ.get("JAXRIG_TEST_MPIRUN", "mpirun").split(":"))
def test_mpirun(cli, expected, mpirun, tasks):
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo"}  # for version 4; 5 has no such mode
    under = [shutil.which(mpirun), "--allow-run-as-root", "--oversubscribe", "-n", str(tasks)]
    cli.start(*JOB, under=under, **loopback).finish().ok()
    assert_trained_once_on_two_ranks(cli, expected)


@pytest.mark.parametrize("tasks", [1, 2])
def test_srun(cli, slurm, expected, tasks):
    cli.start(*JOB, under=["srun", f"--ntasks={tasks}"], **slurm).finish().ok()
    assert_trained_once_on_two_ranks(cli, expected)


@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ("--ntasks=1 --gres=gpu:2", 2),
        ("--ntasks=2 --gres=gpu:2", 2),
        ("--ntasks=2 --gpus-per-task=1", 1),
    ],
)
def test_srun_gives_each_gpu_one_rank(cli, slurm, host, options, sees):
    job = cli.start(
        "--",
        cli.write("who.py", WHO),
        under=["srun", *options.split()],
        **slurm,
        **host(H100, H100),
    )
    assert sorted(job.finish().ok().out.splitlines()) == [
        f"[rank {rank}] 2 {sees}" for rank in (0, 1)
    ]


def test_the_sbatch_example(cli, slurm, expected):
    smaller = ["--nodes=1", "--gpus-per-node=2", "--output=job.out"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["sbatch", "--wait", *smaller, ROOT / "deploy/slurm.sbatch", *JOB]
    cli.spawn(command, PATH=path, **slurm).finish().ok()
    assert_trained_once_on_two_ranks(cli, expected)
