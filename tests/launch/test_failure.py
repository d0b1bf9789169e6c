"""The remedy for each error that CUDA, NCCL and XLA are known to give."""

import pytest

from jaxrig.launch.failure import Failure, remedy, report

NCCL = "INTERNAL: NCCL operation ncclCommInitRankConfig(...) failed: unhandled system error"
LOWER, RAISE = "lower ++env.XLA_CLIENT_MEM_FRACTION", "raise ++env.XLA_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize(
    ("details", "advice"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 802 bytes", RAISE),
        (f"{NCCL}. Last NCCL warning(error) log entry 'Cuda failure 2 'out of memory''", LOWER),
        (f"{NCCL}. Last NCCL warning(error) log entry 'Failed to CUDA calloc 64 bytes'", LOWER),
        ("RESOURCE_EXHAUSTED: Failed to instantiate CUDA graph: CUDA_ERROR_OUT_OF_MEMORY", LOWER),
        ("Underlying backend ran out of memory trying to instantiate command buffer", LOWER),
        ("Failed to load in-memory CUBIN (compiled for a different GPU?).: out of memory", LOWER),
        (f"{NCCL}\nNCCL WARN Cuda failure 802 'system not yet initialized'", "fabricmanager"),
        (
            f"{NCCL}\nNCCL WARN Cuda failure 804 'forward compatibility was attempted'",
            "cuda-compat",
        ),
        (
            "INTERNAL: [cudnn_frontend] Error: No execution plans support the graph.",
            "attention=xla",
        ),
        ("RuntimeError: Unable to initialize backend 'cuda': not in the list", "LD_LIBRARY_PATH"),
        (f"{NCCL} 'Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory'", "memlock"),
        (f"{NCCL} 'MNNVL (cliqueSize 8) is available but not working'", "nvidia-imex"),
        ("NCCL WARN Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
        ("INTERNAL: RET_CHECK failure (gpu_compiler.cc) dnn_support != nullptr", "did not start"),
        (NCCL, "nccl=no_p2p"),
        ("OSError: [Errno 28] No space left on device", "free space"),
        ("Number of devices 16 must equal the product of mesh_shape (8,)", "per_node"),
        ("    assert len(jax.local_devices()) == 8\nAssertionError", "per_node"),
    ],
)
def test_each_known_error_has_its_remedy(details, advice):
    assert advice in report(Failure(code=1, cause="rank 0 raised", details=details), True)


def test_nccls_reason_may_be_in_the_log_alone():
    log = "NCCL WARN Call to ibv_reg_mr failed"
    assert "memlock" in remedy(Failure(code=1, cause="", details=NCCL, output=log), False)


def test_a_path_or_an_old_warning_suggests_nothing():
    details = '  File "/mesh/shard.py", line 1\nKeyError: 3'
    failure = Failure(code=1, cause="", details=details, output="NCCL WARN out of memory")
    assert remedy(failure, True) is None


def test_a_signal_or_the_rank_itself_may_name_the_remedy():
    assert "dmesg" in remedy(Failure(code=137, cause=""), False)
    assert remedy(Failure(code=2, cause="", details=NCCL, remedy="its own"), False) == "its own"
