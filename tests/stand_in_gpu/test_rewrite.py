"""`rewrite=fast` with cuDNN's own call, on the stand-in driver."""

import re

import pytest

from support import ROOT, stand_in

pytestmark = pytest.mark.stand_in
T4 = "Tesla T4:7.5:15"
# Four attentions on two GPUs. Only the activations are split, so XLA chooses all the rest.
SHARDED = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
attend = jax.nn.dot_product_attention

def loss(params, x, by_token, tokens):
    w, bias = params
    q = x * w
    padded = attend(q, q, q, mask=tokens[:, None, None, :])
    odd = attend(q[:, :31], q[:, :31], q[:, :31])
    learned = attend(by_token * w, q, q, bias=bias, is_causal=True)
    split = {"mesh": mesh, "in_specs": P("data"), "out_specs": P("data")}
    manual = jax.shard_map(lambda q: attend(q, q, q, is_causal=True), **split)(q)
    return sum(jnp.sum(each**2) for each in (padded, odd, learned, manual))

x = np.ones((8, 32, 2, 16), np.float32)
split = [jax.device_put(x, NamedSharding(mesh, spec)) for spec in (P("data"), P(None, "data"))]
given = ((x[0, 0], np.ones((32, 32), np.float32)), *split, np.ones((8, 32), bool))
step = jax.jit(jax.grad(loss)).lower(*given).compile()
step(*given)
open("step.hlo", "w").write(step.as_text())
"""
SMALL = """
import jax, numpy as np
def loss(w):
    q = (np.ones((2, 16, 2, {width}), np.float32) @ w)
    return jax.nn.dot_product_attention(q, q, q).sum()
jax.jit(jax.grad(loss)).trace(np.ones(({width}, {width}), np.float32))
"""
BIASED = """
import jax, jax.numpy as jnp
from jaxrig.llama.kernels import for_attention

def loss(params, bias, mask):
    q, learned = params
    packed = for_attention("cudnn", cpu=False).attention(q, q, q, None, mask)
    fixed = jax.nn.dot_product_attention(q, q, q, bias=jnp.tanh(bias), is_causal=True)
    return (packed + fixed + jax.nn.dot_product_attention(q, q, q, bias=learned)).sum()

q, bias = jnp.ones((2, 64, 4, 64), jnp.bfloat16), jnp.ones((1, 4, 64, 64))
given = (q, bias), bias, jnp.ones((2, 1, 64, 64), bool)
traced = jax.jit(jax.grad(loss)).trace(*given)
"""
AT_ODDS = """
from jaxrig.rewrite.comparison import _agreed
rank = jax.process_index()
open(f"verdict{rank}", "w").write(str(_agreed("planted", "differs" if rank else None)))
"""
# The driver's numbers mean nothing, so none is measured.
FAST = ("rewrite=fast", "rewrite.min_flops=0", "rewrite.tolerance=null", "run_dir=out")


@pytest.mark.every_jax
def test_sharded_attention(cli, gpus):
    script = cli.write("job.py", SHARDED)
    result = cli(*FAST, "launch.mode=per_node", "--", script, **gpus(2, log=cli.folder)).ok()
    assert (
        "rewrite: 4 of 4 attentions fused; not measured: rewrite.tolerance is null\n" in result.err
    )
    assert any(name == "cudnnBackendExecute" for name, *_ in stand_in.calls(cli.folder, 0))
    text = (cli.folder / "step.hlo").read_text()
    shapes = dict(re.findall(r"(%\S+) = \w+\[([\d,]*)\]", text))
    calls = re.findall(r'custom-call\((.*?)\), custom_call_target="__cudnn\$fmha', text)
    assert len(calls) == 8
    for call in calls:  # each device has one share of the batch, in every operand
        rows = {shapes[name].split(",")[0] for name in re.findall(r"%[\w.-]+", call)}
        assert len(rows - {"1"}) == 1


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (T4, "nothing was changed; turing GPUs have no bf16, so the program is left as it is"),
        (
            "NVIDIA A100-SXM4-80GB:8.0:80",
            "activations in bf16; 3 matmuls in bf16; 1 attention left: it needs heads",
        ),
    ],
)
def test_a_gpu_gets_only_what_it_has(cli, gpus, kind, said):
    script = cli.write("job.py", SMALL.format(width=256))
    assert f"rewrite: {said}" in cli(*FAST, "--", script, **gpus(1, kind)).ok().err


@pytest.mark.every_jax
def test_cudnn_is_asked_only_for_the_gradient_of_a_learned_bias(cli, gpus):
    script = cli.write("job.py", BIASED + "open('step', 'w').write(str(traced.jaxpr))")
    cli(*FAST, "--", script, **gpus(1)).ok()
    text = (cli.folder / "step").read_text()
    calls = re.findall(r"(?s)attention_bwd_wrapper\[.*?variadic_args=\(True, (\w+)\)", text)
    assert sorted(calls) == ["False", "False", "True"]
    assert "bf16[2,1,128,128]" in text  # the packed rows' mask, which ended in half a tile


def test_each_attention_is_compared_on_the_gpu_and_the_ranks_agree(cli, gpus):
    script = cli.write("job.py", SMALL.format(width=16) + AT_ODDS)
    words = ("rewrite=flash", "rewrite.min_flops=0", "launch.mode=per_gpu", "run_dir=out")
    said = cli(*words, "--", script, **gpus(2, log=cli.folder)).ok().err
    for rank in range(2):  # the script itself only traces
        assert any(name == "cudnnBackendExecute" for name, *_ in stand_in.calls(cli.folder, rank))
    assert "1 of 1 attention fused" in said or "1 left: on this GPU, cuDNN's kernel" in said
    assert "raised" not in said
    verdicts = {(cli.folder / f"verdict{rank}").read_text() for rank in range(2)}
    assert verdicts in ({"None"}, {"differs"})


LIVE_PEAKS = """
import runpy, sys, jax
runpy.run_path(sys.argv.pop(1))
print(*(device.memory_stats()["peak_bytes_in_use"] for device in jax.devices()))
"""


@pytest.mark.parametrize("count", [2])
def test_auto_fits_a_script_to_the_pool_as_plan_does_and_has_its_peak(cli, gpus, count):
    sizes = f"--layers=8 --width=1024 --vocab=1024 --length=1024 --rows={12 * count} --steps=2"
    program = ROOT / "benchmarks/programs/large_gpt.py"
    script = ("--", cli.write("job.py", LIVE_PEAKS), program, *sizes.split())
    words = ("rewrite=auto", "rewrite.tolerance=null")
    ran = cli(*words, "run_dir=out", *script, **gpus(count)).ok()
    target = ("target.gpu=h100", f"target.count={count}", "++env.XLA_CLIENT_MEM_FRACTION=0.07")
    (arm,) = cli("plan", "--json", *target, *words, *script).json()["arms"]  # with as small a pool
    for text in (ran.err, arm["rewrites"]["summary"]):
        assert f"of its state are split over {count} devices" in text
        assert re.search("outputs recomputed in 1 block; .* 1 of 1 attention fused", text)
    expected = max(arm["peak_bytes"] + arm["held_bytes"], arm["init_peak_bytes"])
    assert list(map(int, ran.out.split()[-count:])) == pytest.approx([expected] * count, rel=0.05)
    assert arm["attention"] == "cudnn"


WIDE = """
import jax, numpy as np
x, w = np.ones((64, 64), np.float32), np.ones((2, 64, 64), np.float32)
step = jax.jit(jax.grad(lambda w: (jax.numpy.tanh(x @ w[0]) @ w[1]).sum())).lower(w).compile()
step(w)
open("step.hlo", "w").write(step.as_text())
"""


def test_an_fp8_step_gets_the_flags_by_which_cublas_takes_it(cli, gpus):
    words = ("rewrite=fp8", "rewrite.fp8_width=64", *FAST[1:])
    assert "1 matmul in FP8" in cli(*words, "--", cli.write("job.py", WIDE), **gpus(1)).ok().err
    assert "__cublas$lt$matmul$f8" in (cli.folder / "step.hlo").read_text()
