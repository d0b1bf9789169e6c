"""Through the real nvidia-ml-py, against the stand-in library."""

import ctypes
import os

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.cli import main
from jaxrig.hardware import nvml
from jaxrig.hardware.inventory import Gpu, visible
from support import H100, Result, clean_environ, stand_in

B200 = "NVIDIA B200:10.0:179"
SECOND_HOST = "launch.nodes=2 launch.node_rank=1 launch.coordinator=127.0.0.1"


@pytest.fixture
def env(host, tmp_path, monkeypatch, capsys):
    """`jaxrig env --json` in this process, with the library that LD_LIBRARY_PATH names."""

    def run(*words, **environ):
        library = ctypes.CDLL(f"{environ['LD_LIBRARY_PATH']}/libnvidia-ml.so.1")
        with monkeypatch.context() as patch:
            patch.setattr(pynvml, "nvmlLib", library)
            patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
            for name in os.environ.keys() - clean_environ().keys() - {"JAXRIG_CACHE_DIR"}:
                patch.delenv(name)
            for name, value in ({"HOME": str(tmp_path)} | environ).items():
                patch.setenv(name, value)
            patch.chdir(tmp_path)
            return Result(main(["env", "--json", *words]), *capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("gpu", "generation", "precision"),
    [
        ("Tesla V100-SXM2-32GB:7.0:32", "volta", "fp32"),
        ("Tesla T4:7.5:15", "turing", "fp32"),
        ("NVIDIA A10:8.6:22", "ampere", "bf16"),
        ("NVIDIA L4:8.9:22", "ada", "bf16"),
        ("NVIDIA H200:9.0:140", "hopper", "bf16"),
        ("NVIDIA GB10:12.1:0", "blackwell", "bf16"),
        ("NVIDIA Next:14.0:500", "future", "bf16"),
    ],
)
def test_generation_and_precision_follow_compute_capability(env, host, gpu, generation, precision):
    settings = env(**host(gpu, gpu)).json()
    assert [found["generation"] for found in settings["gpus"]] == [generation] * 2
    assert (settings["processes"], settings["precision"]) == (2, precision)


@pytest.mark.parametrize(
    ("nvlink", "words", "forced"),
    [
        (4, "", True),
        (0, "", False),
        (2, "", False),  # bridged in pairs
        (2, "launch.processes=2", True),
        (4, SECOND_HOST, False),
        (4, "nccl=single_host", True),
        (2, "nccl=single_host", False),
        (4, f"nccl=single_host {SECOND_HOST}", False),
    ],
)
def test_ll128_is_forced_only_on_one_host_joined_by_nvlink(env, host, nvlink, words, forced):
    settings = env(*words.split(), **host(*[H100] * 4, nvlink=nvlink)).json()
    assert ("NCCL_PROTO" in settings["env"]) == forced


@pytest.mark.parametrize(
    ("listed", "indices"),
    [
        ("3,0", [3, 0]),
        ("1, 2,", [1, 2]),
        ("0,9,1", [0]),
        ("2,-1,1", [2]),
        ("GPU-a2,GPU-a10", [2, 1]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(env, host, listed, indices):
    settings = env(CUDA_VISIBLE_DEVICES=listed, **host(*[H100] * 4)).json()
    assert [gpu["index"] for gpu in settings["gpus"]] == indices
    kind = "uuid" if "GPU" in listed else "index"
    passed = settings["env"]["CUDA_VISIBLE_DEVICES"]
    assert passed == ",".join(str(gpu[kind]) for gpu in settings["gpus"])


@pytest.mark.parametrize("listed", ["", "4", "1,1", "GPU-a", "all"])
def test_a_list_that_leaves_no_gpu_is_never_a_cpu_run(env, host, listed):
    env(CUDA_VISIBLE_DEVICES=listed, **host(H100, H100)).refused("CUDA_VISIBLE_DEVICES", "gpu=cpu")


@pytest.mark.parametrize(
    ("gpus", "state", "mentions"),
    [
        ([H100], {"init_error": 18}, "reboot"),
        ([H100], {"init_error": 9}, "driver"),
        ([H100], {"init_error": 999}, "recreated"),
        ([H100], {"driver": "470.57.02"}, "525"),
        ([], {}, "no GPU"),
        ([H100, "NVIDIA T400:7.5:4"], {}, "different models"),
        (["Tesla P100:6.0:16"], {}, "Volta"),
        ([H100], {"mig": 2}, "MIG"),
    ],
)
def test_an_unusable_host_is_an_error(env, host, gpus, state, mentions):
    env(**host(*gpus, **state)).refused(mentions)


def test_gpu_cpu_works_beside_a_broken_driver(env, host):
    assert env("gpu=cpu", **host(H100, init_error=18)).json()["gpus"] == []


def test_one_mig_slice_works(env, host):
    settings = env(CUDA_VISIBLE_DEVICES="MIG-a002", **host(H100, mig=2)).json()
    assert [gpu["memory_bytes"] for gpu in settings["gpus"]] == [10 * 2**30]


def test_more_ranks_than_gpus_and_a_contrary_platform_are_refused(env, host):
    env("launch.processes=3", **host(H100, H100)).refused("launch.processes")
    env(JAX_PLATFORMS="cpu", **host(H100)).refused("JAX_PLATFORMS")


@pytest.mark.parametrize(
    ("words", "environ", "protocols", "says"),
    [
        ("++env.NCCL_P2P_DISABLE=1", {}, None, ""),
        ("", {"NCCL_P2P_LEVEL": "LOC"}, None, ""),
        ("", {"NCCL_CONF_FILE": "nccl.conf"}, None, ""),
        ("nccl=[single_host,no_p2p]", {}, None, "left out"),
        ("", {"NCCL_P2P_DISABLE": "0"}, "SIMPLE,LL,LL128", ""),
        ("nccl=no_p2p ++env.NCCL_PROTO=^LL", {}, "^LL", "corrupt"),
        ("nccl=no_p2p", {"NCCL_PROTO": "^LL128"}, "^LL128", ""),
    ],
)
def test_ll128_is_not_forced_with_peer_to_peer_off(
    env, host, tmp_path, words, environ, protocols, says
):
    (tmp_path / "nccl.conf").write_text("NCCL_P2P_DISABLE=1\n")
    result = env(*words.split(), **host(H100, H100, nvlink=2), **environ)
    assert result.json()["env"].get("NCCL_PROTO") == protocols
    assert says in result.err if says else "LL128" not in result.err


def test_an_inherited_ll128_is_refused_off_nvlink(env, host):
    pasted = {"NCCL_PROTO": "SIMPLE,LL,LL128"}
    env(**host(H100, H100), **pasted).refused("corrupt", "unset NCCL_PROTO")
    env("nccl=no_p2p", **host(H100, H100, nvlink=2), **pasted).refused("NCCL_P2P_DISABLE")
    for safe in (host(H100), host(H100, H100, nvlink=2)):
        assert env(**safe, **pasted).json()["env"].items() >= pasted.items()


def test_cuda_12_gets_a_warning_only_where_its_cublas_is_faulty(env, host):
    assert "CUDA 13" in env(**host(B200)).ok().err
    assert "CUDA 13" not in env(**host("NVIDIA GeForce RTX 5090:12.0:31")).ok().err


@pytest.mark.processes
def test_a_library_that_lacks_a_function_ends_no_command(env, host, tmp_path):
    stand_in.build_nvml(tmp_path, "-DOLD_DRIVER")
    old = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert len(env(**host(H100) | old).json()["gpus"]) == 1
    env(**host(H100, driver="495.29") | old).refused("525")


def test_a_mistake_in_the_users_catalog_shows_at_once(env, host, tmp_path):
    (tmp_path / "catalog.yaml").write_text("h100: {memory_bytes: 80}")
    env(JAXRIG_PRESETS=str(tmp_path), **host(H100)).refused("catalog.yaml", "memory_bytes")


@pytest.mark.processes
def test_without_a_driver(cli):
    if nvml.detect().driver:
        pytest.skip("this host has a driver")
    assert "CPU (no GPU in use)" in cli("env", JAXRIG_PLATFORM="").ok().out
    cli(JAXRIG_PLATFORM="gpu").refused("docker compose up cpu")
    cli("gpu=hopper").refused("jaxrig plan")
    assert cli("env", "--json", "gpu=hopper").json()["precision"] == "bf16"
    assert cli("env", "--json", "gpu=hopper", "precision=fp8").json()["precision"] == "fp8"


GPUS = tuple(Gpu(index=i, name="x", uuid=f"GPU-{i}f", capability=(9, 0)) for i in range(4))


@given(st.permutations(GPUS), st.integers(1, 4), st.lists(st.booleans(), min_size=4, max_size=4))
def test_any_mix_of_indices_and_uuids_keeps_its_order(gpus, count, by_uuid):
    listed = [gpu.uuid if uuid else str(gpu.index) for gpu, uuid in zip(gpus, by_uuid, strict=True)]
    assert visible(GPUS, ",".join(listed[:count])) == (tuple(gpus[:count]), None)


@given(st.text("0123,- GPUf²"))
def test_any_list_gives_distinct_gpus_or_a_reason(listed):
    gpus, reason = visible(GPUS, listed)
    assert len(set(gpus)) == len(gpus)
    assert gpus or reason
