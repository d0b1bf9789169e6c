"""Have cuDNN itself build each form of attention that jaxrig emits, for GPUs that are not here.

It computes no numbers. It refuses a graph that it has no kernel for, and tells each workspace.
`judge_attention` in environments.sh gives it the JAX, the cuDNN and the libcuda that this takes.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig.hardware import catalog, cudnn
from jaxrig.hooks import cudnn_call
from jaxrig.hooks.planning import absent_gpus
from jaxrig.llama.kernels import for_attention
from jaxrig.plan import hlo
from jaxrig.rewrite.passes import Rewriter
from jaxrig.rewrite.record import Record
from jaxrig.rewrite.settings import Settings

BATCH, LENGTH, HEADS, KV_HEADS, WIDTH, WINDOW = 2, 1024, 4, 2, 64, 256
SCORES_BYTES = BATCH * HEADS * LENGTH * LENGTH * 2
attend = jax.nn.dot_product_attention


def loss(params, mask):
    q, k, wide, learned = params
    slope = np.arange(LENGTH, dtype=np.float32) / LENGTH
    window = {"is_causal": True, "local_window_size": (WINDOW - 1, 0)}
    model = for_attention("cudnn", cpu=False).attention
    half = [x.astype(jnp.float16) for x in (q, k, k)]
    results = [
        attend(q, k, k),
        attend(wide, wide, wide, is_causal=True),
        attend(q, k[:, 1:], k[:, 1:]),  # an odd length is told to the kernel
        attend(*half, is_causal=True),
        attend(q, k, k, **window),
        attend(q, k, k, mask=mask),
        attend(q, k, k, bias=slope, is_causal=True),
        attend(q, k, k, bias=learned),
        attend(q, k, k, bias=learned, is_causal=True),
        attend(q, k, k, bias=learned, **window),
        model(q, k, k, WINDOW, mask),  # packed rows
    ]
    return sum(jnp.square(each.astype(jnp.float32)).sum() for each in results)


def judge(name):
    gpu, record = catalog.lookup(name), Record()
    cudnn_call.check_against(gpu.capability)
    sharding = jax.sharding.SingleDeviceSharding(absent_gpus(gpu, 1, 1)[0])

    def shaped(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    q, k = (shaped(jnp.bfloat16, BATCH, LENGTH, heads, WIDTH) for heads in (HEADS, KV_HEADS))
    wide = shaped(jnp.bfloat16, 1, LENGTH, 1, cudnn.widest_head(gpu.capability, below=sys.maxsize))
    params = (q, k, wide, shaped(jnp.float32, 1, HEADS, LENGTH, LENGTH))
    restore = Rewriter(Settings(passes=("flash",), capability=gpu.capability), record).install()
    step = jax.jit(jax.grad(loss)).lower(params, shaped(bool, BATCH, 1, LENGTH, LENGTH))
    restore()
    assert not record.to_json()["left"], record.to_json()["left"]
    module = hlo.parse(step.compile().as_text())
    calls = [
        call
        for computation in module.computations.values()
        for call in computation.values()
        if call.find(r'custom_call_target="(__cudnn\$fmha\w*Backward)"')
    ]
    assert len(calls) == sum(row["count"] for row in record.to_json()["changed"]) + 1
    for call in calls:
        *gradients, workspace = call.arrays
        assert workspace.bytes, "cuDNN was not asked"
        # As plan has it: only a bias's gradient takes a workspace of the scores' size.
        assert workspace.bytes // SCORES_BYTES == len(gradients) - 3, call.shape
    print(f"cuDNN takes all {len(calls)} forms of attention on {gpu.name}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        judge(name)
