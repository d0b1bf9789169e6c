import itertools
import re
import shutil
from types import SimpleNamespace

import pytest

from jaxrig.hardware import checks, cuda
from jaxrig.hardware.inventory import Gpu, Inventory
from jaxrig.util.errors import UsageError
from support import H100

B200 = "NVIDIA B200:10.0:179"


def findings(result):
    """(level, topic) of each line, once every one that is not ok has shown a remedy."""
    lines = result.out.splitlines()
    for line, following in itertools.pairwise(lines):
        if line.startswith(("problem", "warning")):
            assert "remedy:" in following
    return {(line[:8].strip(), line[9:].split(":")[0]) for line in lines}


@pytest.mark.ranks
def test_a_ready_host_passes_a_real_collective(cli):
    result = cli("doctor", https_proxy="http://user:secret@127.0.0.1:9").ok()
    assert findings(result) >= {("ok", "collective"), ("warning", "proxies"), ("warning", "GPUs")}
    assert "secret" not in result.out


@pytest.mark.processes
def test_every_problem_is_listed_with_its_remedy(cli, host):
    environ = host(B200, B200, busy=4321)
    cli.write("toolkit/libcudnn.so.9", "")
    environ["LD_LIBRARY_PATH"] += f":{cli.folder / 'toolkit'}"
    result = cli(
        "doctor", "run_dir=toolkit/libcudnn.so.9/x", XLA_FLAGS="--xla_gpu_typo=1", **environ
    )
    assert result.code == 1
    problems = {
        ("problem", t)
        for t in ("other processes", "settings", "folders", "CUDA libraries", "cuBLAS")
    }
    assert findings(result) >= problems | {("warning", "links"), ("skipped", "collective")}
    assert "4321" in result.out


@pytest.mark.processes
def test_a_desktop_does_not_fail_a_host(cli, host):
    result = cli("doctor", XLA_FLAGS="--xla_gpu_typo=1", **host(H100, busy=4321, draws=1))
    assert ("warning", "other processes") in findings(result)


@pytest.mark.parametrize(
    ("gib", "draws", "level"), [(1, (), "warning"), (7, (), "problem"), (7, (9,), "problem")]
)
def test_other_processes_are_judged_by_the_memory_that_they_hold(gib, draws, level):
    held = {"other_processes": (9,), "process_bytes": (gib << 30,), "drawing_processes": draws}
    gpu = Gpu(
        index=0, name="GRID A10-24Q", uuid="1", capability=(8, 6), memory_bytes=24 << 30, **held
    )
    levels = {finding.topic: finding.level for finding in checks.gpus(Inventory(gpus=(gpu,)))}
    assert levels == {"GPUs": "ok", "vGPU": "warning", "other processes": level}


@pytest.mark.processes
def test_a_broken_driver_is_a_finding(cli, host):
    result = cli("doctor", **host(H100, init_error=18))
    assert result.code == 1
    assert {("problem", "GPUs"), ("ok", "proxies")} <= findings(result)


def test_dockers_default_shm_is_a_problem_only_for_nccl(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    assert [checks.shared_memory(nccl).level for nccl in (True, False)] == ["problem", "warning"]


@pytest.mark.parametrize(("driver", "capability"), [("570.1", (9, 0)), ("580.1", (7, 0))])
def test_cuda_13_needs_more_than_cuda_12(driver, capability):
    host = Inventory(
        gpus=(Gpu(index=0, name="x", uuid="GPU-1", capability=capability),), driver=driver
    )
    cuda.check_build(host, 12)
    with pytest.raises(UsageError, match="CUDA 12 build"):
        cuda.check_build(host, 13)


@pytest.mark.processes
@pytest.mark.parametrize("command", ["run", "bench", "tune"])
def test_nothing_starts_on_a_cublas_that_can_corrupt_data(cli, host, command):
    result = cli(command, **host(B200, driver="570.124"))
    result.refused("corrupt", "'.[cuda13]'", "make run CUDA=13", "docker compose", "580", "570.124")
    assert "warning" not in result.err
    assert not (cli.folder / "outputs").exists()


@pytest.mark.processes
def test_doctor_starts_no_rank_on_that_cublas(cli, host):
    result = cli("doctor", **host(B200))
    assert result.code == 1
    assert findings(result) >= {("problem", "cuBLAS"), ("skipped", "collective")}


def b200(driver):
    gpu = Gpu(index=0, name="NVIDIA B200", uuid="GPU-1", capability=(10, 0))
    return Inventory(gpus=(gpu,), driver=driver)


@pytest.mark.parametrize(
    ("builds", "cublas", "remedy"),
    [([13], "13.1.0.3", "nvidia-cublas>=13.2"), ([12, 13], "13.2.0", "new environment")],
)
def test_cuda_13_is_not_enough_by_itself(monkeypatch, builds, cublas, remedy):
    def install(builds, cublas):
        plugins = [f"jax_cuda{major}_plugin" for major in builds]
        monkeypatch.setattr(cuda, "find_spec", plugins.__contains__)
        found = [SimpleNamespace(version=cublas)]
        monkeypatch.setattr(cuda, "metadata", SimpleNamespace(distributions=lambda name: found))

    install(builds, cublas)
    fault = cuda.faulty_cublas(b200("580.65"))
    assert fault.level == "problem"
    assert re.search(remedy, fault.remedy)
    install([13], "13.11.0")
    assert cuda.faulty_cublas(b200("580.65")) is None


def test_a_b200_with_an_old_driver_is_not_sent_back_to_cuda_12():
    with pytest.raises(UsageError, match=r"needs driver 580.*\n.*remedy: install a newer driver"):
        cuda.check_build(b200("570.1"), 13)
