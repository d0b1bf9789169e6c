"""launch.mode=auto: a script gives what it gives under `python`, or stops with the choices."""

import pytest

from jaxrig.config.arms import Arm
from jaxrig.config.overrides import parse
from jaxrig.job import rewrites
from jaxrig.plan import planner
from jaxrig.util.errors import UsageError
from support import H100, RANKS, stand_in

PRINTS_ITS_RANK = "import jax\nprint('process', jax.process_index())\n"
ONE_DEVICE = """
import jax, numpy as np
@jax.jit
def train_step(w, x):
    return w - jax.grad(lambda w: ((x @ w - 1) ** 2).mean())(w)
try:
    w = train_step(np.zeros(4, "f"), np.ones((8, 4), "f"))
except Exception:
    pass
print("trained on", jax.device_count())
"""
SAVES = """
import os, orbax.checkpoint as ocp
with ocp.StandardCheckpointer() as saver:
    saver.save(os.path.abspath("saved"), {"w": w})
"""
PMAP = """
import jax, numpy as np
def train_step(w, x):
    return w - jax.lax.pmean(jax.grad(lambda w: ((x @ w - 1) ** 2).mean())(w), "i")
n = jax.local_device_count()
x = np.random.default_rng({seed}).normal(size=(n, 8, 4)).astype("f")
jax.pmap(train_step, "i")(np.ones((n, 4), "f"), x).block_until_ready()
print("trained on", n)
"""
SHARDED = """
import jax, numpy as np
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "i"), jax.P("i"))
def train_step(w, x):
    return w - jax.grad(lambda w: ((x @ w - 1) ** 2).mean())(w)
w = jax.device_put(np.arange(4, dtype="f"), rows)
x = np.random.default_rng(0).normal(size=(8, 4)).astype("f")
jax.jit(train_step)(w, jax.make_array_from_process_local_data(rows, x))
print("trained")
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("code", "words", "first_line"),
    [
        ("", [], "1 process: job.py (one process as under python, since it shows no sign"),
        (
            "import data",
            [],
            "2 processes: job.py (one process per GPU, since data.py:2 has jax.pro",
        ),
        ("", [RANKS], "2 processes: job.py (launch.mode=per_gpu)"),
        ("import data", ["rewrite=data_parallel"], "1 process: job.py (one process, for rewrite="),
    ],
)
def test_the_first_line_says_what_was_chosen_and_why(cli, host, code, words, first_line):
    cli.write("data.py", PRINTS_ITS_RANK)
    environ = host(H100, H100)
    out = cli("env", "xla=none", *words, "--", cli.write("job.py", code), **environ).ok().out
    assert out.startswith(f"2 x NVIDIA H100 80GB HBM3, {first_line}")


@pytest.mark.processes
def test_a_repeat_and_a_bench_choose_as_a_run_does(cli):
    script = cli.write("job.py", "open('started', 'a').write('x')")
    cli("run_dir=out", "--", script).ok()
    cli("bench", "++env.A=1", "bench.trials=2", "--", script).ok()
    assert (cli.folder / "started").read_text() == "x" * 5
    cli.write("job.py", "import os; print(os.environ['RANK'])")
    assert len(cli("-cn", "out").ok().out.splitlines()) == 2


@pytest.mark.processes
def test_several_tasks_of_a_script_for_one_process_are_refused(cli):
    words = ("launch.nodes=2", "launch.node_rank=0", "launch.coordinator=127.0.0.1:1234")
    cli("env", *words, "--", cli.write("job.py", ONE_DEVICE)).refused("2 hosts or tasks", RANKS)


def test_a_plan_chooses_as_a_run_does(tmp_path):
    def mode(code, count):
        (tmp_path / "job.py").write_text(code)
        arm = Arm("", parse(["target.gpu=h100", f"target.count={count}", "xla=none"]))
        return planner.job_of(arm, {}, [str(tmp_path / "job.py")]).config.launch.mode

    assert (mode(ONE_DEVICE, 8), mode(PRINTS_ITS_RANK, 16)) == ("per_node", "per_gpu")
    with pytest.raises(UsageError, match="2 hosts"):
        mode(ONE_DEVICE, 16)


def test_auto_splits_only_a_script_that_is_one_process(tmp_path):
    def is_split(rewrite, code, count=8):
        (tmp_path / "job.py").write_text(code)
        words = [f"rewrite={rewrite}", "target.gpu=h100", f"target.count={count}", "xla=none"]
        job = planner.job_of(Arm("", parse(words)), {}, [str(tmp_path / "job.py")])
        return rewrites.settings(job.config, job.sizing, job.capability, job.environment).fsdp

    assert is_split("auto", ONE_DEVICE)
    assert is_split("fsdp", PRINTS_ITS_RANK)
    assert is_split("auto", PRINTS_ITS_RANK)
    assert not is_split("auto", "import jax\njax.distributed.initialize()")
    assert not is_split("[auto,data_parallel]", ONE_DEVICE)
    with pytest.raises(UsageError, match="rewrite=fsdp runs a script as one process"):
        is_split("fsdp", ONE_DEVICE, count=16)


@pytest.mark.compiler
def test_a_plan_gives_a_rank_its_variables_and_foretells_its_stop(cli):
    script = cli.write("job.py", "import os\nos.environ['RANK']" + ONE_DEVICE)
    words = ("target.gpu=h100", "target.count=2", "xla=cublas", "--", script)
    (arm,) = cli("plan", "--json", *words).json()["arms"]
    assert arm["launch_mode"] == "per_gpu"
    assert any("a run would stop at this step" in caveat for caveat in arm["caveats"])


@pytest.mark.ranks
def test_a_script_for_one_device_saves_and_sees_what_python_shows_it(cli):
    result = cli("--", cli.write("job.py", ONE_DEVICE + SAVES)).ok()
    assert result.out == "[rank 0] trained on 1\n"
    assert (cli.folder / "saved/_CHECKPOINT_METADATA").exists()
    assert "warning" not in result.err


@pytest.mark.ranks
@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (PRINTS_ITS_RANK + ONE_DEVICE, "each of the 2 ranks would train a copy"),
        (PRINTS_ITS_RANK + PMAP.format(seed=0), "give their step the same examples"),
        pytest.param(SHARDED, "give their step the same examples", marks=pytest.mark.slow),
    ],
    ids=["copies", "pmap", "sharded"],
)
def test_ranks_that_repeat_each_other_stop_at_the_first_step(cli, code, cause):
    result = cli("launch.restarts=1", "--", cli.write("job.py", code))
    result.refused(cause, "launch.mode=per_node", RANKS)
    assert "trained" not in result.out
    assert "restart 1" not in result.err


@pytest.mark.ranks
def test_ranks_with_examples_of_their_own_go_on(cli):
    script = cli.write("job.py", PMAP.format(seed="jax.process_index()"))
    assert cli("--", script).ok().out.count("trained on 1") == 2


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("code", "lines", "hints"),
    [
        (ONE_DEVICE, ["[rank 0] trained on 2"], 1),
        (PMAP.format(seed=0), ["[rank 0] trained on 2"], 0),
        (PMAP.format(seed="jax.process_index()"), [f"[rank {i}] trained on 1" for i in (0, 1)], 0),
    ],
    ids=["one device", "pmap", "ranks"],
)
def test_a_script_of_each_kind_on_two_gpus(cli, gpus, code, lines, hints):
    result = cli("--", cli.write("job.py", code), **gpus(2)).ok()
    assert sorted(result.out.splitlines()) == lines
    assert result.err.count("rewrite=data_parallel") == hints


@pytest.mark.stand_in
def test_one_process_may_pick_its_gpu(cli, gpus):
    code = "import os, jax\nos.environ.setdefault('CUDA_VISIBLE_DEVICES', '1')\n" + ONE_DEVICE
    result = cli("--", cli.write("job.py", code), **gpus(2, log=cli.folder)).ok()
    assert result.out == "[rank 0] trained on 1\n"
    assert "[rank 0]" not in result.err
    calls = stand_in.calls(cli.folder, 0)
    assert {call[1] for call in calls if call[0] == "cuDevicePrimaryCtxRetain"} == {"1"}
