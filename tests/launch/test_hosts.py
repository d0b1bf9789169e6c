"""Several hosts, as several launchers on loopback."""

import signal
import socket

import pytest

from support import H100, RANKS, SMALL, free_port, losses, wait_for

pytestmark = pytest.mark.processes
LOOP = "import time\nprint('running')\nwhile True: time.sleep(0.05)"


@pytest.fixture
def node(cli):
    def start(rank, *words, nodes=2, command="run", **environ):
        where = f"launch.coordinator=127.0.0.1:{start.port}"
        shape = (f"launch.nodes={nodes}", f"launch.node_rank={rank}", "launch.processes=1")
        return cli.start(command, where, *shape, *words, **environ)

    start.port = free_port()
    return start


@pytest.mark.ranks
@pytest.mark.slow
def test_hosts_start_in_any_order_and_train_as_one_host_would(cli, node):
    words = (*SMALL, "train.steps=4", "parallel=fsdp")
    second = node(1, *words).wait_to_print("waiting")
    node(0, *words).finish().ok()
    second.finish().ok()
    (run_dir,) = cli.folder.glob("outputs/run-*")
    assert {path.name for path in run_dir.glob("*.log")} == {"rank-0.log", "rank-1.log"}
    cli(*words, "run_dir=one").ok()
    assert losses(run_dir) == losses(cli.folder / "one") != {}


@pytest.mark.parametrize(
    ("words", "environ", "mentions"),
    [
        (
            ["xla=cublas", "train.seed=5"],
            {"NCCL_ALGO": "Tree"},
            ["xla_gpu_enable_triton_gemm is false", "train.seed is 5", "NCCL_ALGO is Tree"],
        ),
        (["launch.processes=2"], {}, ["launch.processes is 2"]),
    ],
)
def test_hosts_that_differ_both_stop_and_say_how(cli, node, words, environ, mentions):
    for job in (node(0), node(1, *words, **environ)):
        job.finish(60).refused(*(f"{each} on node 1" for each in mentions))
    assert not list(cli.folder.glob("outputs/*/rank-*"))


def test_hosts_that_count_the_nodes_differently_both_stop(cli, node):
    for job in (node(0), node(1, "launch.nodes=3")):
        job.finish(60).refused("launch.nodes=3")
    assert not list(cli.folder.glob("outputs/*/rank-*"))


@pytest.mark.compiler
def test_hosts_with_different_gpus_stop(node, host):
    for job in (node(0, **host(H100)), node(1, **host("NVIDIA H200:9.0:140"))):
        job.finish(60).refused("the GPU model is NVIDIA H200 on node 1")


@pytest.mark.parametrize(("ranks", "nodes"), [((0, 0), 2), ((0, 1, 1), 3)])
def test_two_hosts_with_one_node_rank(node, ranks, nodes):
    for job in [node(rank, nodes=nodes) for rank in ranks]:
        job.finish(60).refused(f"two hosts have launch.node_rank={ranks[-1]}")


def test_a_host_that_never_comes(node):
    jobs = []
    for rank in (0, 1):
        node.port = free_port()  # so that they do not find each other
        jobs.append(node(rank, "launch.join_seconds=1"))
    for rank, job in enumerate(jobs):
        job.finish(20).refused(f"node {1 - rank} never came")


@pytest.mark.ranks
def test_ranks_of_two_hosts_join_and_know_their_place(cli, node):
    code = """
        import os, jax
        print(*map(os.getenv, ["RANK", "WORLD_SIZE", "LOCAL_RANK"]), jax.device_count())
    """
    jobs = [node(rank, "--", cli.write("job.py", code)) for rank in (1, 0)]
    assert [job.finish().ok().out for job in jobs] == ["[rank 1] 1 2 0 2\n", "[rank 0] 0 2 0 2\n"]


def test_a_probe_and_a_latecomer_do_not_disturb_the_job(cli, node):
    script = cli.write("job.py", LOOP)
    first = node(0, RANKS, "--", script).wait_to_print("waiting")

    def probe():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", node.port)) == 0 and connection.send(
                b"GET /\n"
            )

    wait_for(probe)
    second = node(1, RANKS, "--", script).wait_to_print("running")
    node(1, RANKS, "--", script).finish(60).refused("two hosts have launch.node_rank=1")
    second.process.terminate()
    assert [job.finish(10).code for job in (first, second)] == [143, 143]
    cli.assert_no_process_left()


@pytest.mark.parametrize(
    ("lost", "number"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_lost_host_is_named(cli, node, lost, number):
    jobs = [
        node(rank, "launch.host_seconds=3", RANKS, "--", cli.write("job.py", LOOP))
        for rank in (0, 1)
    ]
    jobs[lost].wait_to_print("running").process.send_signal(number)
    result = jobs[1 - lost].finish(seconds=3 + 5)
    assert result.code == 1
    assert f"lost node {lost}" in result.err.splitlines()[-1]
    jobs[lost].process.kill()
    cli.assert_no_process_left()


def test_a_failure_on_one_host_restarts_and_then_ends_both(cli, node):
    code = "import os, time\ntime.sleep(600) if os.environ['JAXRIG_RANK'] == '0' else exit(9)"
    for job in [
        node(rank, "launch.restarts=1", "--", cli.write("job.py", code)) for rank in (0, 1)
    ]:
        result = job.finish(60)
        assert result.code == 9
        assert "restart 1 of 1" in result.err
        assert "error: rank 1 exited with code 9" in result.err


@pytest.mark.slow
def test_bench_across_hosts_gives_one_result_timed_on_the_slowest(cli, node):
    code = """
        import os
        print("step_time", (1 + int(os.environ["JAXRIG_RANK"])) * float(os.environ["T"]))
    """
    words = ("--json", "++env.T=choice(2,1)", "bench.trials=2", "--", cli.write("job.py", code))
    first, second = (node(rank, *words, command="bench") for rank in (0, 1))
    arms = first.finish().json()["arms"]
    assert [arm["step_seconds"] for arm in arms] == pytest.approx([4, 2])
    assert second.finish().ok().out == ""
    assert len(list(cli.folder.glob("outputs/*/bench.json"))) == 1


def test_hosts_that_would_save_to_a_disk_each_are_refused(cli):
    port, jobs = free_port(), []
    for rank in range(2):
        (cli.folder / f"host{rank}").mkdir()
        words = (f"launch.coordinator=127.0.0.1:{port}", "launch.nodes=2", "launch.processes=1")
        words += (f"launch.node_rank={rank}", f"data.path={cli.folder}/examples/documents.jsonl")
        jobs.append(cli.start(*words, "checkpoint.dir=saved", under=("env", f"--chdir=host{rank}")))
    for job in jobs:
        job.finish(60).refused("does not share", "checkpoint.dir")
