"""How a rank starts and ends on the stand-in driver: scripts, faults of the host, and `doctor`."""

import pytest

from support import RANKS, stand_in

pytestmark = pytest.mark.stand_in
T4 = "Tesla T4:7.5:15"
MATMUL = """
import jax, numpy as np
{before}
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda name, **_: print(name))
x = np.ones((16, 16), np.float32)
kept = jax.jit(lambda x: x @ x)(x)
print("cache", jax.config.jax_enable_compilation_cache)
"""


def gpus_used(folder, rank):
    calls = stand_in.calls(folder, rank)
    return {int(call[1]) for call in calls if call[0] == "cuDevicePrimaryCtxRetain"}


@pytest.mark.every_jax
def test_two_ranks_autotune_together_share_the_cache_and_end_without_a_word(cli, gpus):
    script = cli.write("job.py", MATMUL.format(before=""))
    environ = gpus(2, autotune=1) | {"JAXRIG_CACHE_DIR": str(cli.folder / "cache")}
    cold, warm = (cli(RANKS, "--", script, **environ).ok() for _ in range(2))
    assert (cold.out.count("cache_hits"), warm.out.count("cache_hits")) == (0, 2)
    assert "[rank" not in cold.err + warm.err


def test_a_script_cannot_put_two_ranks_on_one_gpu_nor_make_the_cache_hang_them(cli, gpus):
    before = """import os
jax.config.update("jax_cuda_visible_devices", "0")
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
if os.environ["RANK"] == "1":
    os.environ["XLA_FLAGS"] += " --xla_gpu_enable_triton_gemm=false"
"""
    script = cli.write("job.py", MATMUL.format(before=before))
    result = cli("--", script, **gpus(2, log=cli.folder)).ok()
    assert [gpus_used(cli.folder, rank) for rank in (0, 1)] == [{0}, {1}]
    for setting in ("jax_cuda_visible_devices", "CUDA_VISIBLE_DEVICES"):
        assert result.err.count(f"the script's {setting} is not used") == 1
    assert "the compile cache is off" in result.err
    assert result.out.count("cache False") == 2


def test_one_process_that_hides_a_planned_gpu_is_told(cli, gpus):
    code = MATMUL.format(before='jax.config.update("jax_cuda_visible_devices", "1")')
    result = cli("launch.mode=per_node", "--", cli.write("job.py", code), **gpus(2))
    result.refused("gpu with 2 of 2 was planned", "jax_cuda_visible_devices")


def problems(result):
    """Of `doctor`, but for /dev/shm and the stand-ins' own place on LD_LIBRARY_PATH."""
    lines = result.out.splitlines()
    found = {
        line[9:].partition(":")[0]: f"{line}\n{lines[number + 1]}"
        for number, line in enumerate(lines)
        if line.startswith("problem")
    }
    return {topic: found[topic] for topic in found.keys() - {"/dev/shm", "CUDA libraries"}}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"cuinit_error": 802}, ("error 802", "nvidia-fabricmanager")),
        ({"cuinit_error": 804}, ("error 804", "cuda-compat")),
        ({"cudnn_error": 1001, "scalar": 0}, ("cuDNN did not start",)),
        ({"scalar": 1}, ("gave a wrong result",)),
    ],
)
def test_doctor_names_a_fault_of_the_host(cli, gpus, fault, words):
    result = cli("doctor", **gpus(1, **fault))
    assert result.code == 1
    (problem,) = problems(result).values()
    for word in words:
        assert word in problem
    assert "no_p2p" not in result.out


def test_a_run_names_the_drivers_error(cli, gpus):
    result = cli(
        RANKS, "--", cli.write("job.py", "import jax\njax.devices()"), **gpus(2, cuinit_error=802)
    )
    assert result.code == 1
    assert "nvidia-fabricmanager" in result.err.splitlines()[-1]


def test_jaxs_own_error_stands_where_the_driver_is_well(cli, gpus):
    code = MATMUL.format(before='jax.config.update("jax_cuda_visible_devices", "7")')
    result = cli("--", cli.write("job.py", code), **gpus(1))
    assert (result.code, "Unable to initialize backend 'cuda'" in result.err) == (1, True)


def test_doctor_runs_nccl_and_cudnn(cli, gpus):
    """Its sums and its comparison read as right here, since every scalar is 0."""
    result = cli("doctor", **gpus(2, scalar=0, log=cli.folder))
    assert (problems(result), "ok       cuDNN" in result.out) == ({}, True)
    called = {name for name, *_ in stand_in.calls(cli.folder, rank=1)}
    assert called >= {"ncclAllReduce", "cudnnBackendExecute"}


def test_doctor_asks_no_attention_of_a_gpu_that_has_none(cli, gpus):
    result = cli("doctor", **gpus(1, T4, scalar=0))
    assert (problems(result), "cuDNN" in result.out) == ({}, False)
