"""`rewrite=fast` with cuDNN's own call, on the stand-in driver."""

import re

import pytest

from support import stand_in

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
FAST = ("rewrite=fast", "rewrite.min_flops=0", "run_dir=out")


@pytest.mark.every_jax
def test_sharded_attention(cli, gpus):
    script = cli.write("job.py", SHARDED)
    result = cli(*FAST, "launch.mode=per_node", "--", script, **gpus(2, log=cli.folder)).ok()
    assert "rewrite: 4 of 4 attentions fused\n" in result.err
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
        ("NVIDIA A100-SXM4-80GB:8.0:80", "3 matmuls in bf16; 1 left: it needs heads of width 256"),
    ],
)
def test_a_gpu_gets_only_what_it_has(cli, gpus, kind, said):
    script = cli.write("job.py", SMALL.format(width=256))
    assert f"rewrite: {said}" in cli(*FAST, "--", script, **gpus(1, kind)).ok().err
