"""The numbers of the GPU's program, on CPU devices in this process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jaxrig import fp8
from jaxrig.llama import layers
from jaxrig.train import actions, protocol
from jaxrig.workload.transformer import Transformer
from support import ROOT, SMALL
from support.devices import build, loss_and_gradients

pytestmark = pytest.mark.ranks
VARIANTS = "model.tied=true model.qkv_bias=true model.qk_norm=true model.window=5 model.head_dim=6"
# The default text is the running Python's library, so it gives each Python another batch. How far
# bf16 and FP8 round a gradient off depends on the batch.
TEXT = ROOT / "tests/released/dba54bb/corpus.txt"


def workload(*words, devices=1):
    """Each has the same global batch of 16."""
    return build(
        *SMALL,
        f"data.path={TEXT}",
        "model.layers=4",
        "train.global_batch=16",
        f"train.batch_per_device={16 // devices}",
        *words,
        devices=devices,
    )


def random_params(model):
    """Far from the initial ones, at which attention is nearly uniform and every scale is 1."""
    generator = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: generator.normal(0, 0.3, leaf.shape).astype(np.float32),
        model.state_shapes["params"],
    )


def assert_same(got, expected):
    assert got[0] == pytest.approx(expected[0], abs=1e-4)
    for ours, theirs in zip(*map(jax.tree.leaves, (got[1], expected[1])), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def worst_error(gradients, expected):
    """The largest relative error, in norm, of any one parameter's gradient."""
    errors = jax.tree.map(
        lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), gradients, expected
    )
    return max(jax.tree.leaves(errors))


@pytest.fixture(scope="module")
def params():
    return random_params(workload())


@pytest.fixture(scope="module")
def single_device(params):
    return loss_and_gradients(workload(), params)


def reference_logits(params, tokens, heads=4, kv_heads=2, theta=10000.0):
    """Llama's forward pass for one sequence, head by head, with RoPE as complex numbers."""
    params = jax.tree.map(np.float64, params)

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale

    def rope(x):
        half = x.shape[1] // 2
        turns = np.exp(1j * np.outer(np.arange(len(x)), theta ** (-np.arange(half) / half)))
        z = (x[:, :half] + 1j * x[:, half:]) * turns
        return np.hstack([z.real, z.imag])

    x = params["embed"]["embedding"][tokens]
    for index in range(len(params["layers"]["out"]["kernel"])):
        w = {name: next(iter(leaf.values()))[index] for name, leaf in params["layers"].items()}
        h = norm(x, w["attention_norm"])
        queries = np.split(h @ w["query"], heads, axis=1)
        keys, values = (np.split(h @ w[name], kv_heads, axis=1) for name in ("key", "value"))
        mixed = []
        for head, query in enumerate(queries):
            group = head // (heads // kv_heads)
            weights = np.tril(np.exp(rope(query) @ rope(keys[group]).T / np.sqrt(query.shape[1])))
            mixed.append(weights / weights.sum(1, keepdims=True) @ values[group])
        x = x + np.hstack(mixed) @ w["out"]
        h = norm(x, w["mlp_norm"])
        gate = h @ w["gate"]
        x = x + (gate / (1 + np.exp(-gate)) * (h @ w["up"])) @ w["down"]
    return norm(x, params["head"]["norm"]["scale"]) @ params["head"]["logits"]["kernel"]


@pytest.mark.every_jax
def test_the_forward_pass_agrees_with_numpy(params, single_device):
    model = workload()
    tokens = np.asarray(protocol.device_batch(model, 1))
    expected = np.stack([reference_logits(params, row[:-1]) for row in tokens])
    forward = jax.shard_map(
        model.forward.logits, mesh=model.mesh, in_specs=P(), out_specs=P(), check_vma=False
    )
    np.testing.assert_allclose(jax.jit(forward)(params, tokens[:, :-1]), expected, atol=1e-4)
    picked = np.take_along_axis(expected, tokens[:, 1:, None], axis=-1)[..., 0]
    loss = (np.log(np.exp(expected).sum(-1)) - picked).mean()
    assert single_device[0] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(
    ("words", "devices"),
    [
        ("parallel=dp model.cpu_kernels=true", 4),
        ("parallel=fsdp model.unroll=4 model.remat=attention", 4),
        ("parallel=fsdp parallel.tp=2 parallel.pp=2", 8),
        ("parallel=dp train.batch_per_device=2 model.keep=[qkv,out]", 2),
        ("parallel=fsdp train.batch_per_device=2 model.gather_once=false model.remat=full", 2),
        ("parallel=dp parallel.fsdp=2 parallel.tp=2 train.batch_per_device=1 model.remat=none", 8),
        (
            "parallel=fsdp parallel.tp=2 train.batch_per_device=2 model.reduce_once=false "
            "model.unroll=4",
            4,
        ),
        ("parallel=fsdp train.batch_per_device=2 model.reduce_once=true model.unroll=4", 2),
        pytest.param("parallel=pp train.batch_per_device=2", 4, marks=pytest.mark.slow),
        pytest.param(
            "parallel=dp parallel.pp=2 parallel.microbatches=2", 4, marks=pytest.mark.slow
        ),
    ],
)
def test_every_layout_and_accumulation_gives_the_single_device_loss_and_gradients(
    params, single_device, words, devices
):
    model = workload(*words.split(), devices=devices)
    assert (model.config.train.accumulate > 1) == ("batch_per_device" in words)
    assert_same(loss_and_gradients(model, params), single_device)


def test_the_familys_variants_have_the_same_gradients_on_a_mesh():
    """With a tied vocabulary that no axis divides, and accumulation."""
    words = (*VARIANTS.split(), "model.vocab=257")
    alone = workload(*words, "model.cpu_kernels=true")
    params = random_params(alone)
    assert protocol.count_parameters(alone) == alone.config.model.parameters
    layout = ("parallel.fsdp=2", "parallel.tp=2", "train.batch_per_device=1")
    mesh = workload(*words, *layout, devices=8)
    table = mesh.state_shapes["params"]["embed"]["embedding"]
    assert table.sharding.shard_shape(table.shape) == (257, 8)
    assert_same(loss_and_gradients(mesh, params), loss_and_gradients(alone, params))


def test_a_vocabulary_that_no_axis_divides_is_sharded_all_the_same():
    words = ("model.vocab=257", "model.layers=1")
    alone = workload(*words)
    params = random_params(alone)
    mesh = workload(*words, "parallel=fsdp", "parallel.tp=2", devices=4)
    table = mesh.state_shapes["params"]["embed"]["embedding"]
    assert table.sharding.shard_shape(table.shape) == (257, 8)
    assert_same(loss_and_gradients(mesh, params), loss_and_gradients(alone, params))


def test_the_gradient_is_that_of_the_numpy_loss(params, single_device):
    tokens = np.asarray(protocol.device_batch(workload(), 1))
    generator = np.random.default_rng(1)
    direction = jax.tree.map(lambda leaf: generator.normal(size=leaf.shape), params)

    def loss(step):
        moved = jax.tree.map(lambda p, d: p + step * d, params, direction)
        logits = np.stack([reference_logits(moved, row[:-1]) for row in tokens])
        picked = np.take_along_axis(logits, tokens[:, 1:, None], axis=-1)[..., 0]
        return (np.log(np.exp(logits).sum(-1)) - picked).mean()

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, single_device[1], direction)))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-3)


def test_bf16_is_close_to_fp32_and_keeps_fp32_gradients(params, single_device):
    model = workload("precision=bf16", "parallel=fsdp", devices=2)
    loss, gradients = loss_and_gradients(model, params)
    assert loss != single_device[0]
    assert loss == pytest.approx(single_device[0], rel=5e-3)
    assert {leaf.dtype for leaf in jax.tree.leaves(gradients)} == {np.dtype(np.float32)}
    assert worst_error(gradients, single_device[1]) < 0.06


@pytest.mark.parametrize(
    ("words", "devices"),
    [
        pytest.param("parallel=dp parallel.fsdp=2 parallel.tp=2", 8, marks=pytest.mark.every_jax),
        pytest.param(
            "parallel=fsdp parallel.pp=2 train.batch_per_device=2", 4, marks=pytest.mark.slow
        ),
    ],
)
def test_fp8_is_near_fp32_in_every_layout(params, single_device, words, devices):
    """A collective that was missing or doubled would put a gradient half or all of itself off."""
    model = workload("precision=fp8", *words.split(), devices=devices)
    loss, gradients = loss_and_gradients(model, params)
    assert loss == pytest.approx(single_device[0], rel=1e-2)
    assert 0.06 < worst_error(gradients, single_device[1]) < 0.4


@pytest.mark.every_jax
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_an_fp8_linear_multiplies_rounded_operands_at_any_magnitude(size):
    def rounded(x, dtype):
        scale = 2.0 ** np.ceil(np.log2(np.abs(x).max() / float(jnp.finfo(dtype).max)))
        return (x / scale).astype(dtype).astype(np.float64) * scale

    x, w, g = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32)
    x, w = x * np.float32(size), rounded(w, fp8.VALUES)
    y, backward = jax.vjp(fp8.linear, x, w.astype(np.float32))
    x8, g8 = rounded(x, fp8.VALUES), rounded(g, fp8.GRADIENTS)
    for got, expected in zip((y, *backward(g)), (x8 @ w, g8 @ w.T, x8.T @ g8), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
    assert not fp8.linear(0 * x, w).any()


def with_outliers(seed):
    """A few values are a thousand times the rest, as in a trained model."""
    generator = np.random.default_rng(seed)
    values = generator.normal(size=(2, 32, 64))
    return np.where(generator.random(values.shape) < 0.003, 1000 * values, values).astype("f")


def test_the_bound_of_a_norms_result_is_its_largest_value():
    norm, x = nnx.RMSNorm(64, rngs=nnx.Rngs(0)), with_outliers(0)
    norm.scale[...] = np.linspace(-3, 2, 64, dtype=np.float32)
    assert layers._largest_result(norm, x) == pytest.approx(np.abs(norm(x)).max(), rel=1e-5)


def test_swiglus_fp8_gradients_keep_values_down_to_a_millionth_of_the_largest():
    gate, up, g = map(with_outliers, range(3))
    exact = jax.vjp(lambda gate, up: nnx.silu(gate) * up, gate, up)[1](g)
    rounded = jax.vjp(lambda gate, up: layers.swiglu_fp8(gate, up, False), gate, up)[1](g)
    for ours, theirs in zip(rounded, exact, strict=True):
        assert not (np.frexp(ours)[0] * 8 % 1).any()  # three binary digits
        np.testing.assert_allclose(ours, theirs, rtol=1 / 8, atol=1e-6 * np.abs(theirs).max())


def test_a_subclass_with_a_step_of_its_own_is_not_skipped_for_the_inherited_metrics():
    class Own(Transformer):
        def step(self, state, batch):
            return state, jnp.zeros((), jnp.int8)

    plain = workload("model.layers=1")
    for model, metrics in (
        (plain, {"grad_norm", "learning_rate"}),
        (Own(plain.config, plain.mesh), set()),
    ):
        program = protocol.step_program(model, model.mesh)
        _, loss, got = program.eval_shape(model.state_shapes, model.batch_shapes)
        assert (got.keys(), loss.dtype == jnp.int8) == (metrics, not metrics)


def test_llama2_7b_has_the_published_number_of_parameters():
    assert protocol.count_parameters(build("model=llama2_7b")) == 6_738_415_616


def test_data_goes_on_where_it_stopped_under_another_global_batch():
    before, after = workload(), workload("train.batch_per_device=4", "train.global_batch=4")
    after.seek(3, before.position(3))
    everything = (slice(None), slice(None))
    np.testing.assert_array_equal(after.batch(4)[everything], before.batch(4)[everything][:4])


def test_the_rate_reaches_its_peak_after_the_warm_up_and_a_tenth_at_the_end_of_the_decay():
    class Watched(Transformer):
        def optimizer_for(self, learning_rate):
            self.rates = [float(learning_rate(count)) for count in range(22)]
            return super().optimizer_for(learning_rate)

    plain = workload("train.learning_rate=1", "train.warmup_steps=8", "train.decay_steps=20")
    rates = Watched(plain.config, plain.mesh).rates
    assert [rates[n] for n in (0, 7, 14, 20, 21)] == pytest.approx([1 / 8, 1, 0.55, 0.1, 0.1])


def test_the_validation_loss_counts_each_sequence_once_whatever_the_batch(params, tmp_path):
    tokens = np.random.default_rng(0).integers(0, 256, 5 * 16 + 1)
    np.save(tmp_path / "v.npy", tokens)
    rows = np.stack([tokens[first : first + 17] for first in range(0, 80, 16)])
    logits = np.stack([reference_logits(params, row[:-1]) for row in rows])
    picked = np.take_along_axis(logits, rows[:, 1:, None], axis=-1)[..., 0]
    expected = (np.log(np.exp(logits).sum(-1)) - picked).mean()
    model = workload(f"data.validation={tmp_path / 'v.npy'}", "train.batch_per_device=2", devices=2)
    (validation,) = actions.validation(model.config, model, model.mesh)
    assert validation.run(1, {"params": params})["val_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("words", "devices"),
    [
        ("parallel.cp=4 parallel.fsdp=2 train.batch_per_device=4 model.loss_chunks=2", 8),
        ("parallel.cp=2 parallel.tp=2 parallel.pp=2 train.batch_per_device=4", 8),
    ],
)
def test_shared_sequences_and_a_chunked_loss_give_one_devices_gradients(
    params, single_device, words, devices
):
    assert_same(
        loss_and_gradients(workload(*words.split(), devices=devices), params), single_device
    )
