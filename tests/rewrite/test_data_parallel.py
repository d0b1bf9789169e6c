"""rewrite=data_parallel, and the warning without it. One device's numbers are the reference."""

import contextlib
import pickle
import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrig.rank import first_step
from jaxrig.rewrite import batch
from support.fitting import fitted

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)
W = np.random.default_rng(1).standard_normal((4, 3), np.float32)


@contextlib.contextmanager
def splitting():
    """Gives a function that returns the record's summary."""
    with fitted(data_parallel=True) as record:
        yield lambda: record()["summary"]


def loss_of(w, x):
    return jnp.tanh(x @ w).var()


def new_step(**options):
    """JAX's caches know a function by its identity, so each test has its own."""

    @partial(jax.jit, **options)
    def step(w, x):
        loss, gradient = jax.value_and_grad(loss_of)(w, x)
        return w - gradient, loss

    return step


def assert_close(got, wanted):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), got, wanted)


def programs(name):
    loaded = jax.devices()[0].client.live_executables()
    texts = [module.to_string() for each in loaded for module in each.hlo_modules()]
    return [text for text in texts if text.startswith(f"HloModule jit_{name},")]


@pytest.mark.every_jax
def test_jax_still_lets_a_step_be_seen_and_split():
    def train():
        scale = jax.device_put(np.arange(4, dtype=np.float32), jax.devices()[0])

        @partial(jax.jit, static_argnames="rate", donate_argnums=0)
        def noisy_step(w, key, count, x, rate):
            key, noise = jax.random.split(key)
            x = scale * x + jax.random.normal(noise, x.shape)
            return w - rate * jax.grad(loss_of)(w, x), key, count + 1

        state, donated = (jnp.array(W), jax.random.key(0), jnp.asarray(0)), []
        for x in (X, jnp.array(X), X):
            donated.append(state[0])
            state = noisy_step(*state, x, rate=0.5)
        assert all(each.is_deleted() for each in donated)
        return noisy_step, state

    _, wanted = train()
    with splitting() as summary:
        _step, got = train()
        assert sum("all-reduce" in text for text in programs("noisy_step")) == 1
        types = [jax.typeof(each) for each in got]
    assert summary() == "noisy_step's batch of 8 (x) is split over 8 devices"
    assert_close(got[0], wanted[0])
    assert got[1] == wanted[1]
    assert types == list(map(jax.typeof, wanted))


def test_nnx_with_batch_norm_dropout_and_a_short_batch_has_one_devices_losses():
    def train():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            loss, gradients = nnx.value_and_grad(lambda model: jnp.exp(model(x)).mean())(model)
            optimizer.update(model, gradients)
            return loss

        return [step(model, optimizer, x) for x in (X, X, X[:7], X)], layers[1].mean[...]

    wanted = train()
    with splitting() as summary:
        assert_close(train(), wanted)
    assert "is split over 8 devices" in summary()
    assert "step is not split: a batch of 7 does not divide by 8 devices" in summary()


def test_the_state_mixes_with_the_first_devices_arrays_and_is_saved_and_restored(tmp_path):
    step, committed = new_step(), jax.device_put(X, jax.devices()[0])
    with splitting() as summary:
        w, _ = step(W, committed)
        assert_close(jax.jit(loss_of)(w, committed), loss_of(np.array(w), X))
        assert_close(committed @ w, X @ np.array(w))
        np.save(tmp_path / "w.npy", w)
        for restored in (np.load(tmp_path / "w.npy"), pickle.loads(pickle.dumps(w))):
            assert_close(step(restored, X), step(w, X))
    assert summary() == "step's batch of 8 (x) is split over 8 devices"


@pytest.mark.every_jax
def test_all_but_the_step_runs_on_the_first_device(capfd):
    @jax.jit
    def evaluate(w):
        jax.debug.print("in order", ordered=True)
        return 2 * w

    step, first = new_step(), jax.devices()[0]
    with splitting():
        w, _ = step(W, X)
        with jax.transfer_guard_device_to_device("disallow_explicit"):
            step(w, X)
        assert (w.device, w.sharding.num_devices) == (first, 8)
        for doubled in (evaluate(w), evaluate(w), w + w, w + w):  # JAX's cache serves the second
            assert (doubled.devices(), doubled.committed) == ({first}, False)
            assert_close(doubled, 2 * np.from_dlpack(w))
        jax.effects_barrier()
    assert capfd.readouterr().out.count("in order") == 2


def test_another_function_may_donate_the_state():
    step, halve = new_step(), jax.jit(lambda w: w / 2, donate_argnums=0)
    with splitting():
        w, _ = step(W, X)
        got = step(halve(w), X)
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            step(w, X)
    step = new_step()
    assert_close(got, step(step(W, X)[0] / 2, X))


def scanning(w, xs):
    return jax.lax.scan(lambda w, x: (w - jax.grad(loss_of)(w, x), None), w, xs)[0]


ON_DEVICE = partial(jax.tree.map, jnp.asarray)
LABELS = np.arange(8, dtype=np.int32)
GUESSES = {
    "frozen weights": (lambda w, x, y, frozen: w, ON_DEVICE((W, X, LABELS, W.T)), {1: 0, 2: 0}),
    "a raw key": (lambda w, x, key: w, (W, X, np.zeros(2, np.uint32)), {1: 0}),
    "a batch of a weight's shape": (lambda w, x: w, ON_DEVICE((X, X)), {1: 0}),
    "a reconstruction": (lambda w, x: (w, x), (jnp.asarray(W), X), {1: 0}),
    "microbatches": (scanning, (W, X.reshape(2, 4, 4)), {1: 1}),
}


@pytest.mark.parametrize(("function", "arguments", "axes"), GUESSES.values(), ids=GUESSES)
def test_the_batch_is_found(function, arguments, axes):
    assert batch.axes(jax.make_jaxpr(function)(*arguments), arguments) == axes


def test_a_wrong_guess_changes_no_number():
    def step(x, w):
        return jax.grad(loss_of)(w, x).sum()

    with splitting() as summary:
        got = jax.jit(step)(X.T, X)
    assert "batch of 8 (w) is split" in summary()
    assert_close(got, jax.jit(lambda x, w: step(x, w))(X.T, X))


def sharded():
    halves = NamedSharding(Mesh(jax.devices()[:2], ("data",)), PartitionSpec("data"))
    return new_step()(W, jax.device_put(X, halves))[1]


def pmapped():
    step = jax.pmap(jax.value_and_grad(lambda w, x: loss_of(w, x)), in_axes=(None, 0))
    return np.array(step(W, np.stack([X, X]))[0])[0]


def printing_in_order():
    def step(w, x):
        jax.debug.callback(lambda: None, ordered=True)
        return jax.value_and_grad(loss_of)(w, x)

    return jax.jit(step)(W, X)[0]


def with_ref():
    def step(ref, x):
        loss, ref[...] = jax.value_and_grad(loss_of)(ref[...], x)
        return loss

    return jax.jit(step)(jax.new_ref(jnp.array(W)), X)


def with_own_data():
    return jax.jit(jax.value_and_grad(lambda w: loss_of(w, X)))(W)[0]


LEFT = {
    "sharded": (sharded, "shards or places its arrays itself"),
    "pmap": (pmapped, "shards or places its arrays itself"),
    "elsewhere": (lambda: new_step()(W, jax.device_put(X, jax.devices()[1]))[1], "places its"),
    "ref": (with_ref, "jax.Ref"),
    "no batch": (with_own_data, "looks like a batch"),
    "eager": (lambda: jax.value_and_grad(jax.jit(loss_of))(W, X)[0], "no jitted function with a"),
    "refused by JAX": (printing_in_order, "JAX refuses an ordered print"),
}


@pytest.mark.parametrize(("script", "reason"), LEFT.values(), ids=LEFT)
def test_what_cannot_be_split_runs_as_it_is_and_is_told(script, reason):
    with splitting() as summary:
        assert_close(script(), np.tanh(X @ W).var())
    assert reason in summary()
    assert "is split" not in summary()


@pytest.mark.parametrize(("script", "warnings"), [(with_own_data, 1), (sharded, 0), (pmapped, 0)])
def test_only_a_first_step_on_one_device_is_warned_of(script, warnings, capfd):
    undo = first_step.watch_devices(SimpleNamespace(processes=1), pytest.fail)
    try:
        jax.jit(lambda x: x + 1)(X)
        script()
        with_own_data()
    finally:
        undo()
    assert capfd.readouterr().err.count("rewrite=data_parallel uses them all") == warnings


SCRIPT = """
import sys
import jax, numpy as np

@jax.jit
def train_step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jax.numpy.tanh(x @ w).var())(w)
    return w - gradient, loss

w = np.random.default_rng(1).standard_normal((4, 3), np.float32)
for _ in range(10):
    w, loss = train_step(w, np.random.default_rng(0).standard_normal((8, 4), np.float32))
if "--save" in sys.argv:
    import os, orbax.checkpoint as ocp
    with ocp.StandardCheckpointer() as saver:
        saver.save(os.path.abspath("saved"), {"w": w})
        saver.wait_until_finished()
        assert (saver.restore(os.path.abspath("saved"))["w"] == w).all()
print("loss", float(loss))
"""


def losses(result):
    """From the script's own lines. On a busy host, a profile's advice speaks of the loss too."""
    printed = re.findall(r"(?m)^(?:\[rank \d+\] )?loss (\S+)$", result.out)
    assert printed
    return [float(loss) for loss in printed]


@pytest.mark.ranks
def test_copies_are_warned_of_and_the_option_gives_their_loss_in_one_process(cli):
    script = cli.write("job.py", SCRIPT)
    copies = cli("launch.mode=per_gpu", "--", script).ok()
    assert copies.err.count("each of the 2 ranks trains a copy") == 1
    words = "rewrite=[fast,data_parallel]", "profile=true", "run_dir=split"
    split = cli(*words, "--", script, "--save").ok()
    assert losses(split) == pytest.approx(losses(copies)[:1], rel=1e-4)
    assert "rewrite: train_step's batch of 8 (x) is split over 2 devices" in split.err
    assert "runs on 1 of" not in split.err
    assert [row["rewrite"] for row in cli.read("split/rewrites.json")["changed"]] == [
        "data_parallel"
    ]
    assert "all-reduce" in (cli.folder / "split/profile/step.hlo").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("run", "launch.mode=per_gpu"), "launch.mode=per_gpu starts one for each GPU"),
        (("plan", "target.gpu=h100", "target.count=16"), "this job has 2 hosts"),
    ],
)
def test_several_processes_are_refused(cli, words, cause):
    cli(*words, "rewrite=data_parallel", "--", cli.write("job.py", SCRIPT)).refused(cause)


@pytest.mark.stand_in
def test_one_process_steps_on_two_gpus(cli, gpus):
    script = cli.write("job.py", SCRIPT + "print(w.sharding.num_devices)")
    result = cli("rewrite=data_parallel", "--", script, **gpus(2)).ok()
    assert len(losses(result)) == 1
    assert result.out.split()[-1] == "2"
    assert "is not split" not in result.err
