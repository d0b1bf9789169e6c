"""What a job's ranks are given, on hosts that the stand-in NVML describes."""

import os

import pytest

from support import H100, RANKS

pytestmark = pytest.mark.processes


@pytest.mark.parametrize(
    ("gpus", "more", "words", "on"),
    [
        ([H100, H100], {}, [], True),
        ([H100, H100], {"slow_pcie": 2}, [], False),
        ([H100, H100.replace(":80", ":79")], {}, [], False),
        ([H100, H100], {"slow_pcie": 2}, ["launch.mode=per_node"], True),
        ([H100, H100, H100], {"slow_pcie": 4}, ["launch.processes=2"], True),
        ([H100], {}, ["gpu=cpu"], False),
    ],
)
def test_the_cache_is_on_only_where_every_rank_has_one_key(cli, host, gpus, more, words, on):
    environ = cli("env", "--json", *words, **host(*gpus, **more)).json()["env"]
    assert ("JAX_COMPILATION_CACHE_DIR" in environ) == on
    assert environ.get("JAX_ENABLE_COMPILATION_CACHE") == (None if on else "false")


def test_ranks_with_too_few_cores_are_warned_of(cli):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    script = cli.write("job.py", "")
    two, one = (
        cli.start(f"launch.processes={n}", RANKS, "--", script, under=one_core) for n in (2, 1)
    )
    assert two.finish().ok().err.count("only 1 CPU core for 2 ranks") == 1
    assert "CPU core" not in one.finish().ok().err


@pytest.mark.compiler
def test_ranks_share_one_gpu_list_and_are_bound_near_their_gpu(cli, host):
    code = """
        import os
        print(os.environ["CUDA_VISIBLE_DEVICES"].count("GPU-"), os.sched_getaffinity(0))
    """
    out = cli(RANKS, "--", cli.write("job.py", code), **host(H100, H100, affinity=1)).ok().out
    allowed = os.sched_getaffinity(0)
    assert sorted(out.splitlines()) == [f"[rank {i}] 2 {allowed & {i} or allowed}" for i in (0, 1)]


@pytest.mark.processes
def test_a_host_that_would_train_a_copy_of_its_own_is_refused(cli):
    cli(NODE_RANK="1", WORLD_SIZE="16").refused("would train alone", "launch.nodes=1")
