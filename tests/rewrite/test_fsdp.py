"""rewrite=fsdp and rewrite.donate. One device's numbers are the reference."""

import pickle
from functools import partial

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrig.hooks import steps
from jaxrig.rewrite import options
from jaxrig.util.errors import UsageError
from support.fitting import TOKENS, fitted, loss_of, needing, new_params, new_state, new_step, train

same = partial(np.testing.assert_allclose, rtol=1e-5)
X = np.random.default_rng(0).standard_normal((16, 32), np.float32)


def is_split(tree):
    large = [x for x in jax.tree.leaves(tree) if np.size(x) >= 256]
    return bool(large) and all(x.addressable_data(0).size * 8 == x.size for x in large)


@pytest.fixture(scope="module")
def losses():
    return train(new_step(), steps=6)[1]


@pytest.mark.every_jax
def test_the_state_is_born_split_and_the_step_is_lowered_alike_each_time(losses):
    programs = set()

    def see(name, jaxpr, lower):
        lowering = lower()
        if name == "step":
            programs.add(lowering._hlo)
        return lowering

    with fitted(fsdp=True) as record:
        state, undo = new_state(), steps.on_lowering(see)
        assert is_split(state)
        try:
            state, got = train(new_step(), state)
        finally:
            undo()
        assert is_split(state)
        assert "batch of 16 (tokens) and 208.0 KiB of its state are split" in record()["summary"]
    same(got, losses[:3])
    assert len(programs) == 1


def by_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", new_state())


@pytest.mark.parametrize(
    "through",
    [
        by_orbax,
        lambda state, _: pickle.loads(pickle.dumps(state)),
        lambda state, _: jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), state),
        lambda state, _: jax.device_put(
            serialization.from_bytes(state, serialization.to_bytes(state))
        ),
    ],
    ids=["orbax", "pickle", "numpy", "flax"],
)
def test_a_saved_state_comes_back_split_and_trains_on(losses, through, tmp_path):
    with fitted(fsdp=True):
        step = new_step()
        state = through(train(step)[0], tmp_path)
        assert is_split(state)
        same(train(step, state)[1], losses[3:])


def test_evaluation_works_eagerly_and_on_a_batch_of_one_device(losses):
    with fitted(fsdp=True):
        params, pinned = new_params(), jax.device_put(TOKENS, jax.devices()[0])
        same([jax.jit(loss_of)(params, pinned), loss_of(params, TOKENS)], losses[0])
        same(train(new_step(), tokens=pinned)[1], losses[:3])


@pytest.mark.every_jax
def test_a_split_array_has_a_device_and_goes_through_dlpack():
    with fitted(fsdp=True):
        table = new_params()["table"]
        assert is_split(table)
        assert table.device == jax.devices()[0]
        np.testing.assert_array_equal(np.from_dlpack(table), np.asarray(table))


def test_a_batch_that_does_not_divide_is_not_split():
    wanted = train(new_step(), tokens=TOKENS[:5])[1]
    with fitted(fsdp=True) as record:
        same(train(new_step(), tokens=TOKENS[:5])[1], wanted)
        assert "but a batch of 5 does not divide" in record()["summary"]


def test_a_step_that_is_compiled_ahead_of_time(losses):
    with fitted(fsdp=True):
        state = (*new_state()[:2], np.int32(0))
        state, got = train(new_step().lower(state, TOKENS).compile(), state)
        assert is_split(state)
    same(got, losses[:3])


def by_linen():
    model = flax.linen.Sequential([flax.linen.Dense(64), jnp.tanh, flax.linen.Dense(32)])

    @jax.jit
    def step(params, x):
        loss, slopes = jax.value_and_grad(lambda p: ((model.apply(p, x) - x) ** 2).mean())(params)
        return jax.tree.map(lambda p, slope: p - 0.1 * slope, params, slopes), loss

    return train(step, model.init(jax.random.key(0), X), X)


def by_nnx():
    rngs = nnx.Rngs(0)
    parts = nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(32, 64, rngs=rngs), *parts, nnx.Linear(64, 32, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, slopes = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
        optimizer.update(model, slopes)
        return loss

    losses = [float(step(model, optimizer, X)) for _ in range(3)]
    return nnx.state(model, nnx.Param), losses


@pytest.mark.parametrize("script", [by_linen, by_nnx])
def test_a_library_trains_as_on_one_device_with_everything_recomputed(script):
    wanted = script()[1]
    with fitted(fsdp=True, remat=True, peak_bytes=1):
        params, got = script()
        assert is_split(params)
    same(got, wanted)


@pytest.mark.parametrize("by", ["jit", "batch"])
def test_a_script_keeps_its_own_sharding(losses, by):
    whole = NamedSharding(Mesh(jax.devices()[:2], "own"), PartitionSpec())
    with fitted(fsdp=True) as record:
        if by == "jit":
            state, got = train(jax.jit(new_step(), in_shardings=whole, out_shardings=whole))
        else:
            state, got = train(new_step(), tokens=jax.device_put(TOKENS, whole))
        assert state[0]["table"].devices() == whole.device_set
        assert len(new_params()["table"].devices()) == 1
        assert "step is not split: the script shards" in record()["summary"]
    same(got, losses[:3])


def test_arrays_stay_on_a_device_that_the_script_names():
    with fitted(fsdp=True), jax.default_device(jax.devices()[1]):
        assert new_params()["table"].devices() == {jax.devices()[1]}


def test_an_ordered_print_is_refused_with_the_way_out():
    @jax.jit
    def show(x):
        jax.debug.print("{}", x.sum(), ordered=True)

    with fitted(fsdp=True), pytest.raises(UsageError, match="rewrite=fsdp spreads show") as caught:
        show(new_params()["table"])
    assert "ordered=True" in caught.value.remedy


@pytest.mark.parametrize("fsdp", [False, True])
def test_only_the_state_is_donated_and_only_when_asked(losses, fsdp):
    for donate in (False, True):
        with fitted(fsdp=fsdp, donate=donate):
            step, tokens = new_step(), jnp.asarray(TOKENS)
            old = train(step, tokens=tokens, steps=2)[0]  # the next call is served by JAX's cache
            same(train(step, old, tokens)[1], losses[2:5])
            assert (old[0]["table"].is_deleted(), tokens.is_deleted()) == (donate, False)


def test_matmuls_are_measured_on_the_split_step():
    with fitted(fsdp=True, remat=True, peak_bytes=1, passes=("bf16",), tolerance=0.05) as record:
        train(new_step(), steps=1)
        assert 0 < record()["worst_error"] < 0.05
        assert "7 matmuls in bf16" in record()["summary"]


def accumulating_step():
    @jax.jit
    def step(params, tokens):
        def one(total, rows):
            return jax.tree.map(jnp.add, total, jax.grad(loss_of)(params, rows)), None

        total, _ = jax.lax.scan(one, params, tokens)
        return total

    return step


@pytest.mark.parametrize(
    ("peaks", "split"), [((8,), False), ((12, 8), True)], ids=["whole fits", "only split fits"]
)
def test_auto_keeps_weights_whole_where_a_loop_would_gather_them_again(peaks, split):
    tokens = TOKENS.reshape(2, 8, -1)
    wanted = accumulating_step()(new_params(), tokens)
    with fitted(needing(*peaks), fsdp=True, remat=True, may_replicate=True) as record:
        got = accumulating_step()(new_params(), tokens)
        assert is_split(got) == split
        rewrites = [row["rewrite"] for row in record()["changed"]]
        assert rewrites == ["fsdp" if split else "data_parallel", "remat"]
        assert "with nothing recomputed" in record()["summary"]
    jax.tree.map(partial(same, atol=1e-5), got, wanted)


@pytest.mark.parametrize("scanned", [False, True])
def test_auto_splits_the_weights_of_layers_and_sizes_the_thresholds_by_one(scanned, monkeypatch):
    flag = "xla_gpu_all_gather_combine_threshold_bytes"
    assumed = ((flag, "999"), ("xla_gpu_all_reduce_combine_threshold_bytes", "set by the script"))
    monkeypatch.setenv("XLA_FLAGS", f"--{flag}=999")
    with fitted(fsdp=True, remat=True, may_replicate=True, assumed_flags=assumed):
        traced = new_step(scanned=scanned).trace(new_state(), TOKENS)
        assert is_split(new_params())
    assert options.layer_bytes(traced.jaxpr) == 2 * 32 * 128 * 4
    assert traced._params["compiler_options_kvs"] == ((flag, 2**20),)
