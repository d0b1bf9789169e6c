"""A workload's optional members are called, or refused. None is skipped in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrig import Transformer
from jaxrig.train import protocol
from jaxrig.util.errors import UsageError
from support import SMALL
from support.devices import build

pytestmark = pytest.mark.ranks


def subclass(*words, devices=1, **members):
    plain = build(*SMALL, "model.layers=1", *words, devices=devices)
    return type("Own", (Transformer,), members)(plain.config, plain.mesh)


def metrics_of(model):
    program = protocol.step_program(model, model.mesh)
    return set(program.eval_shape(model.state_shapes, model.batch_shapes)[2])


def test_metrics_is_called_whatever_its_arguments_are_named():
    model = subclass(metrics=lambda self, s, tokens, extra=1: (s, 0.0, {"mine": extra}))
    assert metrics_of(model) == {"mine"}


@pytest.mark.parametrize(
    "helper",
    [
        lambda self, logits: logits.mean(),
        lambda self, logits, labels, mask: (logits.argmax() == labels).mean(),
        lambda self, state, batch: {"rows": len(batch)},
    ],
)
def test_a_helper_named_metrics_is_refused(helper):
    with pytest.raises(UsageError, match=r"(?s)Own.metrics .*rename it"):
        metrics_of(subclass(metrics=helper))


def test_an_inner_method_is_used_and_a_forward_of_ones_own_is_refused():
    assert metrics_of(subclass(train_step=lambda self, s, _: (s, 0.0, {"own": 1}))) == {"own"}
    with pytest.raises(UsageError, match="sets `forward`"):
        subclass().forward = None


def test_a_fault_in_metrics_is_not_hidden():
    with pytest.raises(KeyError):
        metrics_of(subclass(metrics=lambda self, state, tokens: state["absent"]))


def test_load_is_called_if_it_needs_no_argument():
    def load(self, strict=True):
        return jax.tree.map(lambda x: np.full(x.shape, 7, x.dtype), self.state_shapes)

    assert protocol.loaded_state(subclass(load=load))["params"]["head"]["norm"]["scale"][0] == 7
    with pytest.raises(UsageError, match=r"Own.load cannot be called as load\(\)"):
        protocol.loaded_state(subclass(load=lambda self, path: path))


def test_a_subclass_chooses_the_optimizer():
    words = ("train.warmup_steps=0", "train.learning_rate=0.5", "data.synthetic=true")
    model = subclass(*words, optimizer_for=lambda self, rate: optax.sgd(rate))
    state, batch = protocol.initial_state(model, 0), protocol.device_batch(model, 1)
    after, _ = jax.jit(model.step)(state, batch)
    gradients = jax.jit(model.loss_and_gradients)(state["params"], batch)[1]
    moved = jax.tree.map(jnp.subtract, state["params"], after["params"])
    np.testing.assert_allclose(
        moved["embed"]["embedding"], 0.5 * gradients["embed"]["embedding"], atol=1e-7
    )


def test_an_optimizer_with_factored_moments_compiles_on_a_mesh():
    def adafactor(self, rate):
        return optax.adafactor(rate, min_dim_size_to_factor=8)

    assert metrics_of(subclass("parallel=fsdp", devices=2, optimizer_for=adafactor)) == {
        "grad_norm"
    }
