"""`rewrite=` as a user types it: the config, a run's line and file, `plan` and `bench`."""

import re

import pytest
import yaml

from jaxrig.config import arms, overrides
from jaxrig.rewrite import bf16, flash
from jaxrig.rewrite.passes import PASSES
from jaxrig.rewrite.record import SMALL, Entry, summary
from support import EXAMPLE, ROOT
from support.in_process import InProcess

ONE = ("launch.processes=1", "rewrite.min_flops=0")


@pytest.fixture
def jaxrig(tmp_path, cache):
    return InProcess(tmp_path, cache)


def switches(config):
    return {name for name, value in config["rewrite"].items() if value is True}


@pytest.mark.parametrize(
    ("word", "on"),
    [
        ("rewrite=none", set()),
        ("rewrite=fast", {"bf16", "flash", "activations", "select"}),
        ("rewrite=[flash,data_parallel]", {"flash", "data_parallel"}),
    ],
)
def test_options_combine_and_a_runs_config_keeps_them(jaxrig, word, on):
    config = jaxrig.config(word, "rewrite.exclude=head", "rewrite.min_flops=5")
    assert (switches(config), config["rewrite"]["exclude"]) == (on, ["head"])
    jaxrig.write("again.yaml", yaml.safe_dump(config))
    assert jaxrig.config("--config-name=again")["rewrite"] == config["rewrite"]
    changed = jaxrig.config("--config-name=again", "rewrite=bf16")
    assert (switches(changed), changed["rewrite"]["min_flops"]) == ({"bf16"}, 5)


def test_a_runs_config_keeps_a_switch_that_was_turned_off(jaxrig):
    config = jaxrig.config("rewrite=auto", "rewrite.activations=false")
    jaxrig.write("again.yaml", yaml.safe_dump(config))
    assert jaxrig.config("--config-name=again")["rewrite"] == config["rewrite"]


def test_a_slip_is_refused_and_the_built_in_model_is_told(jaxrig):
    jaxrig("env", "rewrite=[bf16,flsh]").refused("flash")
    jaxrig("env", "rewrite.min_flops=-1").refused("rewrite.min_flops")
    assert "does nothing to the built-in model" in jaxrig("env", "rewrite=fast").ok().err


@pytest.mark.parametrize("words", [["rewrite=fast"], ["xla=none", "rewrite=fast"]])
def test_bench_puts_a_rewrite_on_trial(words):
    (control, arm), _ = arms.for_bench(overrides.parse(words), {}, {})
    values = [overrides.value_of(each.overrides, "rewrite") for each in (control, arm)]
    assert (arm.name, values) == ("rewrite=fast", [None, "fast"])


def test_each_pass_has_a_switch_and_an_option(jaxrig):
    for each in PASSES:
        assert each.name in switches(jaxrig.config(f"rewrite={each.name}"))


def test_the_line():
    matmul = Entry(rewrite="bf16", operation="matmul")
    attention = Entry(rewrite="flash", operation="attention")
    dropout = Entry(rewrite="flash", operation="attention", source="model.py:88", reason="dropout")
    small = Entry(rewrite="bf16", operation="matmul", source="model.py:3", reason=SMALL)
    matmuls, attentions = [matmul] * 148 + [small], [attention] * 12 + [dropout]
    changes = [bf16.PASS.summary(matmuls), flash.PASS.summary(attentions)]
    assert summary(matmuls + attentions, changes) == (
        "148 matmuls in bf16; 12 of 13 attentions fused; 1 left: dropout at model.py:88"
    )
    assert summary([matmul, dropout, dropout], ["1 matmul in bf16"]) == (
        "1 matmul in bf16; 2 attentions left: dropout at model.py:88"
    )
    assert summary([small], []) == f"nothing was changed; 1 left: {SMALL} at model.py:3"


@pytest.mark.ranks
@pytest.mark.slow
def test_a_script_learns_as_it_did(cli):
    script = (ROOT / "benchmarks/programs/plain_gpt.py", "--small", "--steps=30")
    results = [
        cli(f"rewrite={r}", *ONE, "run_dir=out", "--", *script).ok() for r in ("none", "fast")
    ]
    written, fast = ([float(x) for x in re.findall(r"loss=(\S+)", each.out)] for each in results)
    assert written[-1] < 0.8 * written[0]
    assert fast != written
    assert fast == pytest.approx(written, rel=0.01)
    line = "activations in bf16; 9 matmuls in bf16; 2 of 2 attentions fused"
    assert results[1].err.count(f"rewrite: {line}\n") == 1
    record = cli.read("out/rewrites.json")
    assert (record["format"], record["summary"]) == (1, line)
    (angles,) = {(row["reason"], row["source"].partition(":")[0][-12:]) for row in record["left"]}
    assert angles == ("it does not depend on the parameters", "plain_gpt.py")


@pytest.mark.ranks
def test_a_workload_on_two_ranks(cli):
    result = cli(
        EXAMPLE, "rewrite=fast", "rewrite.min_flops=0", "train.steps=2", "checkpoint.save=false"
    ).ok()
    assert result.err.count("rewrite: activations in bf16; 4 matmuls in bf16\n") == 1


@pytest.mark.ranks
def test_all_ranks_keep_a_matmul_that_only_one_ranks_examples_spoil(cli):
    code = """
        import jax, jax.numpy as jnp, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        rng, mesh = np.random.default_rng(0), Mesh(np.array(jax.devices()), ("data",))
        w, x = rng.normal(size=(16, 32)) / 4, rng.normal(size=(8, 16))
        w[0], x[:, 0] = 1, 300 * jax.process_index()
        x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), x.astype("f4"))
        def on_device(w, x):
            return jax.grad(lambda w: jax.nn.log_softmax(x @ w)[:, 0].sum())(w)
        specs = {"in_specs": (P(), P("data")), "out_specs": P()}
        step = jax.jit(jax.shard_map(on_device, mesh=mesh, **specs))
        step(w.astype("f4"), x).block_until_ready()
        print("rounds:", "bf16" in str(step.trace(w.astype("f4"), x).jaxpr))
    """
    result = cli("rewrite=fast", "rewrite.min_flops=0", "--", cli.write("job.py", code)).ok()
    assert "rewrite: nothing was changed; 1 kept in fp32: job.py:9 would be" in result.err
    assert result.out.count("rounds: False") == 2


@pytest.mark.ranks
def test_a_script_with_no_gradient_is_told(cli):
    result = cli("rewrite=fast", *ONE, "--", cli.write("job.py", "import jax")).ok()
    assert "rewrite: nothing was changed; no function went through jax.grad" in result.err


@pytest.mark.compiler
def test_plan_compiles_the_rewritten_step(cli):
    """The mask is large and made of floats, which a planned script's own arrays would hide."""
    code = """
        import jax, jax.numpy as jnp
        hoard = [jnp.ones(2**24) for _ in range(5)]
        def loss(q):
            scores = jnp.where(jnp.tril(jnp.ones((1024, 1024))) == 0, -jnp.inf, q @ q.mT)
            return (jax.nn.softmax(scores) @ q).sum()
        jax.jit(jax.grad(loss))(jnp.ones((2, 4, 1024, 64)))
    """
    words = ("plan", "--json", "rewrite=fast", "target.count=1")
    (arm,) = cli(*words, "--", cli.write("job.py", code)).json()["arms"]
    assert (arm["attention"], arm["function"]) == ("cudnn", "loss")
    assert [row["detail"] for row in arm["rewrites"]["changed"]] == ["causal"]
    assert "assumes that no matmul is kept" in arm["rewrites"]["summary"]
