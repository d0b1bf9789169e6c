"""rewrite=remat: which blocks it finds, and how much it recomputes in them."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxrig.hooks import jaxprs
from support.fitting import LAYERS, TOKENS, fitted, layer, needing, new_state, new_step, train

same = partial(np.testing.assert_allclose, rtol=1e-5)


def matmuls(step):
    jaxpr = step.trace(new_state(), TOKENS).jaxpr
    return [each.primitive.name for each in jaxprs.equations_of(jaxpr)].count("dot_general")


def blocks(record):
    return sum(row["count"] for row in record["changed"] if row["operation"] == "block")


@pytest.mark.parametrize(
    ("peaks", "again", "said"),
    [
        ((8,), 0, "step needs 8.0 GiB of each device's 10.0 GiB, with nothing recomputed"),
        ((12, 8), 0, "all but the matmuls' outputs recomputed in 3 blocks"),
        ((14, 12, 10), LAYERS, "everything recomputed in 3 blocks"),
        ((14, 13, 12), LAYERS, "2.0 GiB too much: try rewrite.donate=true"),
    ],
)
def test_it_recomputes_as_little_as_fits(peaks, again, said):
    """A block's last matmul is never run again: its result is not needed for a gradient."""
    plain = matmuls(new_step())
    with fitted(needing(*peaks), remat=True) as record:
        assert matmuls(new_step()) == plain + again
        assert said in record()["summary"]


@pytest.mark.every_jax
@pytest.mark.parametrize("scanned", [False, True])
def test_the_losses_stay_with_their_dropout_and_the_compilers_peak_falls(scanned):
    def temporaries(step):
        return step.lower(new_state(), TOKENS).compile().memory_analysis().temp_size_in_bytes

    plain = new_step(scanned=scanned)
    wanted, before = train(plain)[1], temporaries(plain)
    with fitted(remat=True, peak_bytes=1) as record:
        step = new_step(scanned=scanned)
        same(train(step)[1], wanted)
        assert blocks(record()) == (1 if scanned else LAYERS)
        assert not scanned or temporaries(step) < before  # XLA:CPU drops the barriers of the others


def printing(x, weights):
    jax.debug.print("{}", (x @ weights[0]["up"]).sum())
    return layer(x, weights)


@pytest.mark.parametrize("own", [jax.checkpoint(layer), printing])
def test_a_checkpoint_or_a_print_of_the_script_is_left(own):
    with fitted(needing(12, 12, 12), remat=True) as record:
        matmuls(new_step(scanned=True, layer=own))
        rows = [row for row in record()["changed"] if row["operation"] == "block"]
        assert len(rows) == (own is printing)  # its layer is a block apart from the print


def test_the_cpu_has_no_limit():
    with fitted(remat=True) as record:
        train(new_step(), steps=1)
        assert record()["summary"] == (
            "nothing is recomputed in step: its memory has no known limit; "
            "rewrite.peak_gib sets one"
        )
