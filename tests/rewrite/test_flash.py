"""Attention in many spellings, and near misses of it, on the CPU."""

import math
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrig.rewrite import comparison, flash, fused
from support.rewriting import differentiate, distance, installed, normal

pytestmark = pytest.mark.ranks
B, T, H, D = 2, 6, 4, 8
ROUNDED, BF16 = 1e-4, 2e-2  # the kernel's inputs are rounded, so an error lies between these
QKV = tuple(normal(B, T, H, D, seed=seed) for seed in range(3))
TOKENS = np.array([[True] * 4 + [False] * 2, [False] * 6])  # the second example is all padding
LEFT_PADDED = np.array([[False] * 2 + [True] * 4, [True] * 6])


def causal():
    return jnp.tril(jnp.ones((T, T), bool))


def by_hand(change=lambda s: s, softmax=jax.nn.softmax, after=lambda w: w):
    def attention(qkv, *data):
        q, k, v = qkv[:3]
        scores = change(jnp.einsum("bthd,bshd->bhts", q, k) / math.sqrt(D), *qkv[3:], *data)
        return jnp.einsum("bhts,bshd->bthd", after(softmax(scores)), v)

    return attention


def outcomes(function, params=QKV, *data):
    return differentiate(function, params, *data, passes=("flash",)), differentiate(
        function, params, *data
    )


def assert_fused(function, params=QKV, *data, detail=None, count=1):
    found, expected = outcomes(function, params, *data)
    assert (found.reasons, found.count("changed", "attention")) == ([], count)
    assert ROUNDED < distance(found, expected) < BF16
    if detail:
        assert {row["detail"] for row in found.record["changed"]} == {detail}


def assert_left(function, reason, params=QKV, *data):
    found, expected = outcomes(function, params, *data)
    assert found.record["changed"] == []
    assert [reason in each for each in found.reasons] == [True], found.reasons
    assert distance(found, expected) == 0


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("options", "detail"),
    [
        ({}, "no mask"),
        ({"is_causal": True, "scale": 0.2}, "causal"),
        ({"is_causal": True, "local_window_size": (2, 0)}, "a window of 3"),
        ({"local_window_size": 1}, "a mask"),
        ({"bias": normal(1, H, T, T)}, "a bias"),
    ],
)
def test_jaxs_own_attention_with_grouped_heads(options, detail):
    q, k, v = QKV
    grouped = (q, k[:, :, :2], v[:, :, :2])
    assert_fused(lambda x: jax.nn.dot_product_attention(*x, **options), grouped, detail=detail)


def test_attention_whose_batch_has_an_explicit_sharding():
    def loss(qkv, tokens):
        padded = jax.nn.dot_product_attention(*qkv, mask=tokens[:, None, None, :])
        both = padded + jax.nn.dot_product_attention(*qkv, is_causal=True)
        return jnp.square(both).sum(keepdims=True)

    with jax.set_mesh(jax.make_mesh((B,), ("data",), (jax.sharding.AxisType.Explicit,))):
        assert_fused(loss, *jax.device_put((QKV, LEFT_PADDED), jax.P("data")), count=2)


def test_jaxs_own_attention_with_lengths_and_in_bf16():
    def attention(qkv, lengths):
        narrow = (x.astype(jnp.bfloat16) for x in qkv)
        both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return jax.nn.dot_product_attention(*narrow, **both).astype(jnp.float32)

    assert_fused(attention, QKV, np.array([3, 6], np.int32), detail="a mask")


@pytest.mark.every_jax
def test_linen_with_a_causal_mask_and_with_padded_queries():
    layer, x = nn.MultiHeadDotProductAttention(H), normal(B, T, 32)
    params = layer.init(jax.random.key(0), x)

    def padded(params, tokens):
        return layer.apply(params, x, mask=nn.make_attention_mask(tokens, tokens))

    def decoder(params, tokens):
        return layer.apply(params, x, mask=nn.make_causal_mask(tokens))

    assert_fused(decoder, params, TOKENS, detail="causal")
    assert_fused(padded, params, TOKENS, detail="a mask")


def test_nnx():
    layer = nnx.MultiHeadAttention(H, 32, decode=False, rngs=nnx.Rngs(0))
    graph, params = nnx.split(layer)
    assert_fused(lambda params: nnx.merge(graph, params)(normal(B, T, 32)), params)


def test_one_head_of_one_example_under_vmaps():
    """As Equinox has it."""

    def head(q, k, v):
        scores = jnp.einsum("sd,Sd->sS", q / math.sqrt(D), k)
        weights = jax.nn.softmax(jnp.where(causal(), scores, jnp.finfo(jnp.float32).min))
        return jnp.einsum("sS,Sd->sd", weights, v)

    assert_fused(lambda qkv: jax.vmap(jax.vmap(head, 1, 1))(*qkv), detail="causal")


def gemma(q, k, v, tokens):
    """Groups are merged with the heads for the softmax alone."""
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(B, T, 2, 2, D), k[:, :, :2]) / 3
    scores = jnp.where(tokens[:, None, None], scores.reshape(B, T, H, T), -2e38)
    weights = jax.nn.softmax(scores).reshape(B, T, 2, 2, T)
    return jnp.einsum("btkgs,bskh->btkgh", weights, v[:, :, :2])


def bart(q, k, v, tokens):
    """Heads are merged with the batch, but for the bias and the mask."""
    bias, (q, k, v) = v[0, :, :, :T].swapaxes(0, 1), (x.swapaxes(1, 2) for x in (q, k, v))
    scores = (q.reshape(-1, T, D) @ k.reshape(-1, T, D).mT).reshape(B, H, T, T) / 3 + bias
    scores = jnp.where(causal(), scores, -1e9).reshape(-1, T, T)
    return jax.nn.softmax(scores) @ v.reshape(-1, T, D)


def stacked_queries(q, k, v, tokens):
    """Groups are merged with the queries, also in a constant mask."""
    scores = jnp.einsum("bgtd,bsd->bgts", q.swapaxes(1, 2), k[:, :, 0]).reshape(B, H * T, T)
    return jax.nn.softmax(jnp.where(np.tile(np.tri(T) > 0, (H, 1)), scores / 3, -1e9)) @ v[:, :, 0]


@pytest.mark.parametrize(
    ("function", "detail"),
    [(gemma, "a mask"), (bart, "causal, a learned bias"), (stacked_queries, "causal")],
)
def test_scores_whose_axes_are_merged_and_split(function, detail):
    assert_fused(lambda qkv, tokens: function(*qkv, tokens), QKV, LEFT_PADDED, detail=detail)


def test_a_reshape_that_mixes_the_axes_is_left():
    def softmax(scores):
        return jax.nn.softmax(scores.reshape(B, T, H, T)).reshape(scores.shape)

    assert_left(by_hand(softmax=softmax), "a reshape mixes the axes")


@pytest.mark.parametrize("shape", [(T, D), (B, T, D)])
def test_a_router_is_no_attention(shape):
    def loss(params):
        x, routers, experts = params
        gates = jax.nn.softmax(x @ routers[0])
        mixed = jnp.einsum("...e,...ef->...f", gates, jnp.einsum("...d,edf->...ef", x, experts))
        return (mixed + jax.nn.softmax(mixed @ routers[1]) @ experts[:, 0]).sum()

    with installed(passes=("flash",)) as record:
        jax.eval_shape(jax.grad(loss), (normal(*shape), normal(2, D, H), normal(H, D, D)))
    assert record.to_json()["changed"] == record.to_json()["left"] == []


def test_one_head_of_one_example_is_no_router():
    q, k, v = (x[0, :, 0] for x in QKV)
    assert_fused(lambda x: jax.nn.softmax(x[0] @ x[1].T / 3) @ x[2], (q, k, v))


def keys(tokens):
    return tokens[:, None, None, :]


@pytest.mark.parametrize(
    "change",
    [
        lambda s, t: jnp.where(keys(t), s, -1e9),
        lambda s, t: jnp.where(keys(t) & causal(), s, -1e4),
        lambda s, t: jnp.where(keys(t), jnp.where(causal(), s, -jnp.inf), -1e30),
        lambda s, t: s + (1.0 - keys(t)) * -1e9,
        lambda s, t: s - (1.0 - keys(t)) * 1e4,
        lambda s, t: s + jnp.where(keys(t) & causal(), 0, jnp.finfo(jnp.float32).min),
        lambda s, t: jnp.where(causal(), s, -jnp.inf) + jnp.where(keys(t), 0, -1e9),
        lambda s, t: jnp.where(jnp.tril(jnp.ones((T, T)), -1) > 0, s, -1e9),
    ],
)
def test_rows_that_are_masked_whole_keep_their_value_and_gradient(change):
    assert_fused(by_hand(change), QKV, np.stack([TOKENS[1], LEFT_PADDED[0]]))


def window():
    return mask_of("window", T, T)


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (lambda s, t: jnp.where(keys(t) & window(), s, -1e9), "a window of 2, a mask"),
        (lambda s, t: jnp.where(keys(t) * jnp.tri(T) == 0, -1e9, s), "causal, a mask"),
        (
            lambda s, t: jnp.where(nn.combine_masks(keys(t), causal()[None, None]), s, -1e9),
            "causal, a mask",
        ),
        (lambda s, t: jnp.where(keys(t), jnp.where(~causal(), -1e9, s), -1e9), "causal, a mask"),
        (lambda s, t: jnp.where(keys(t) | causal(), s, -1e9), "a mask"),
        (lambda s, t: jnp.where(keys(t) & causal().T, s, -1e9), "a mask"),
    ],
)
def test_the_kernel_skips_what_a_mask_hides_whatever_the_data(change, detail):
    assert_fused(by_hand(change), QKV, np.stack([TOKENS[0], LEFT_PADDED[0]]), detail=detail)


def test_jaxs_own_attention_with_a_window_and_a_mask():
    def attention(qkv, tokens):
        q, k, v = qkv
        options = {"is_causal": True, "local_window_size": (1, 0), "mask": keys(tokens)}
        return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], **options)

    assert_fused(attention, QKV, TOKENS, detail="a window of 2, a mask")


def test_a_softmax_with_where_gives_zeros_for_a_row_with_no_key():
    def attention(qkv, tokens):
        def softmax(scores):
            mask = keys(tokens)
            return jax.nn.softmax(jnp.where(mask, scores, -1e9)) * mask

        return by_hand(softmax=softmax)(qkv)

    assert_fused(attention, QKV, TOKENS)
    assert_fused(by_hand(softmax=lambda s: jax.nn.softmax(s, where=causal())), detail="causal")


def test_a_learned_bias_and_a_learned_temperature_have_their_gradients():
    def change(scores, bias, temperature):
        return jnp.where(causal(), scores * temperature[:, None, None] + bias, -1e9)

    params = (*QKV, normal(T, T), 1 + normal(H) / 4)
    assert_fused(by_hand(change), params, detail="causal, a learned bias")


def test_a_window_is_kept_beside_a_bias():
    def change(scores, bias=lambda: jnp.arange(T) / 4):
        return jnp.where(mask_of("window", T, T), scores + bias(), -1e9)

    assert_fused(by_hand(change), detail="a window of 2, a bias")
    learned = by_hand(lambda scores, bias: change(scores, lambda: bias))
    assert_fused(learned, (*QKV, normal(T, T)), detail="a window of 2, a learned bias")


def test_a_mask_that_ends_in_half_a_tile_is_padded(monkeypatch):
    kernel, shapes = flash._kernel, []

    def noting(*given, **options):
        shapes.append(options["mask"].shape)
        return kernel(*given, **options)

    monkeypatch.setattr(flash, "_kernel", noting)
    qkv = tuple(normal(1, 63, 2, D, seed=seed) for seed in range(3))
    assert_fused(by_hand(lambda s, t: jnp.where(t, s, -1e9)), qkv, np.arange(63) < 40)
    assert shapes == [(1, 1, 128, 128)]


def test_a_large_bias_keeps_its_precision():
    """ALiBi by the key's position alone. bf16 holds 1000.25 as 1000."""
    assert_fused(by_hand(lambda s: s + (1000 + jnp.arange(T) / 4)), detail="a bias")


def test_a_constant_mask_is_seen_from_inside_scan_and_remat():
    def model(qkv):
        mask = np.tri(T) + jnp.zeros((T, T))

        @jax.checkpoint
        def layer(q, _):
            return by_hand(lambda s: jnp.where(mask == 0, -jnp.inf, s))((q, *qkv[1:])), None

        return jax.lax.scan(layer, qkv[0], length=2)[0]

    assert_fused(model, detail="causal")


def exp_by_hand(scores):
    exponentials = jnp.exp(scores - scores.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


SOFTMAXES = [
    jax.nn.softmax,
    exp_by_hand,
    lambda s: jnp.exp(jax.nn.log_softmax(s)),
    lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
    lambda s: jax.nn.softmax(s.swapaxes(-1, -2), axis=-2).swapaxes(-1, -2),
    lambda s: (lambda e: e * (1 / e.sum(-1))[..., None])(jnp.exp(s)),
]


def mask_of(kind, queries, keys):
    ahead = jnp.arange(keys) - jnp.arange(queries)[:, None]
    return {"causal": ahead <= 0, "later": ahead >= 0, "window": (ahead <= 0) & (ahead > -2)}[kind]


@st.composite
def spellings(draw):
    """An attention, and its queries, keys and values."""
    batch, heads, groups = (draw(st.integers(1, 3)) for _ in range(3))
    queries, width = draw(st.sampled_from([3, 4, 7])), draw(st.sampled_from([3, 4, 8]))
    kind = draw(st.sampled_from([None, "causal", "later", "window"]))
    length = queries if kind else draw(st.sampled_from([queries, 5]))
    sizes = {"b": batch, "h": heads, "g": groups, "t": queries, "s": length, "d": width}
    sizes["e"] = draw(st.sampled_from([width, 5]))
    q, k, v, out = ("".join(draw(st.permutations(x))) for x in ("bhgtd", "bhsd", "bhse", "bhgte"))
    scores = "".join(draw(st.permutations("bhg"))) + "ts"
    softmax, scale = draw(st.sampled_from(SOFTMAXES)), draw(st.sampled_from([0.3, 1.0]))
    scale_first, added = draw(st.booleans()), draw(st.booleans())
    fill = draw(st.sampled_from([-1e4, -1e30, -math.inf]))

    def attention(qkv):
        first = jnp.einsum(f"{q},{k}->{scores}", qkv[0] * scale if scale_first else qkv[0], qkv[1])
        first = first if scale_first else scale * first
        if kind:
            mask = mask_of(kind, queries, length)
            first = first + jnp.where(mask, 0, fill) if added else jnp.where(mask, first, fill)
        return jnp.einsum(f"{scores},{v}->{out}", softmax(first), qkv[2])

    shapes = ([sizes[letter] for letter in letters] for letters in (q, k, v))
    return attention, tuple(normal(*shape, seed=seed) for seed, shape in enumerate(shapes))


@settings(max_examples=12)
@given(spellings())
def test_any_spelling_is_fused(spelling):
    assert_fused(*spelling)


@settings(max_examples=15)
@given(st.data())
def test_a_near_miss_is_left_or_comes_out_right(data):
    """All axes have one length, so that a wrong one is never told by its size."""
    qkv = tuple(normal(4, 4, 4, 4, seed=seed) for seed in range(3))
    axis, mask_axes = data.draw(st.integers(0, 3)), data.draw(st.permutations(range(4)))
    second = "".join(data.draw(st.permutations("bhts")))
    fill, offset = data.draw(st.sampled_from([-1e9, -5.0, 0.0])), data.draw(st.integers(-1, 1))
    scale = normal(*data.draw(st.sampled_from([(), (4,), (4, 1), (4, 1, 1)])))

    def attention(qkv):
        mask = jnp.tril(jnp.ones((1, 1, 4, 4), bool), offset).transpose(mask_axes)
        scores = jnp.where(mask, jnp.einsum("bthd,bshd->bhts", *qkv[:2]) * scale, fill)
        return jnp.einsum(f"{second},bshd->bthd", jax.nn.softmax(scores, axis), qkv[2])

    found, expected = outcomes(attention, qkv)
    assert found.count("changed", "attention") + found.count("left", "attention") == 1
    assert distance(found, expected) <= (2 * BF16 if found.record["changed"] else 0)


def dropped(weights):
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape)
    return jnp.where(kept, weights / 0.9, 0)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (by_hand(after=dropped), "dropout"),
        (by_hand(lambda s: 30 * jnp.tanh(s / 30)), "go through tanh"),
        (by_hand(lambda s: jnp.clip(s, -50, 50)), "go through max"),
        (by_hand(lambda s: jnp.where(causal(), s, 0)), "does not hide"),
        (by_hand(softmax=lambda s: jax.nn.softmax(s, -2)), "not over the keys"),
        (by_hand(softmax=lambda s: (e := jnp.exp(s)) / (1 + e.sum(-1, keepdims=True))), "plain"),
        (by_hand(after=lambda w: w * causal()), "masked after the softmax"),
        (by_hand(after=jax.lax.stop_gradient), "used elsewhere"),
        (by_hand(after=lambda w: w + 0 * w.mean()), "used elsewhere"),
        (lambda qkv: jax.default_matmul_precision("highest")(by_hand())(qkv), "a precision"),
    ],
)
def test_what_is_not_plain_attention_is_left_with_its_reason(function, reason):
    assert_left(function, reason)


def test_a_gradient_inside_vmap_is_left_even_behind_a_jit():
    gradient = jax.jit(lambda qkv: jax.grad(lambda qkv: by_hand()(qkv).sum())(qkv))
    with installed(passes=("flash",)) as record:
        jax.eval_shape(jax.vmap(gradient), [x[None] for x in QKV])
    assert "1 left: the gradient is taken inside vmap" in record.to_json()["summary"]


def test_weights_that_are_used_twice_or_returned_are_left():
    def weights(qkv):
        return jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", *qkv[:2]))

    def twice(qkv):
        w = weights(qkv)
        return sum(jnp.einsum("bhts,bshd->bthd", w, v) for v in qkv[1:])

    def penalized(qkv):
        w = weights(qkv)
        return jnp.einsum("bhts,bshd->bthd", w, qkv[2]) + (w * jnp.log(w)).sum()

    assert_left(twice, "used elsewhere")
    assert_left(penalized, "used elsewhere")


@pytest.mark.parametrize(
    "wrong", [{"scale": 0.25}, {"causal": False}, {"window": 2}, {"hides_rows": False}]
)
def test_a_planted_wrong_match_is_caught_by_the_comparison(monkeypatch, wrong):
    right = fused.form_of
    monkeypatch.setattr(fused, "form_of", lambda *given: replace(right(*given), **wrong))
    if "hides_rows" in wrong:
        function, data = by_hand(lambda s, t: jnp.where(keys(t), s, -1e9)), (TOKENS,)
    else:
        function, data = by_hand(lambda s: jnp.where(causal(), s, -1e9)), ()
    assert_left(function, "its replacement has another value", QKV, *data)


def test_a_replacement_with_only_a_wrong_gradient_is_caught(monkeypatch):
    right = fused.replacement

    def wrong(attention, form, kernel, query, *rest):
        return right(attention, form, kernel, jax.lax.stop_gradient(query), *rest)

    monkeypatch.setattr(fused, "replacement", wrong)
    monkeypatch.setattr(comparison, "_verdicts", {})
    assert_left(by_hand(), "its replacement has another gradient")


def test_if_jax_raises_on_the_fused_attention_the_other_passes_still_run(monkeypatch):
    @jax.custom_vjp
    def faulty(x):
        return x

    faulty.defvjp(lambda x: (x, None), lambda *_: 1 / 0)
    kernel = flash._kernel
    monkeypatch.setattr(flash, "_kernel", lambda *given, **named: faulty(kernel(*given, **named)))
    with installed(passes=("bf16", "flash")) as record:
        jax.eval_shape(jax.grad(lambda qkv: by_hand()(qkv).sum()), QKV)
    summary = record.to_json()["summary"]
    assert summary.startswith("2 matmuls in bf16; fusing the attention of <lambda> raised Zero")


@pytest.mark.parametrize(("capability", "width"), [((10, 0), 192), ((12, 0), 256)])
def test_heads_that_this_gpus_cudnn_refuses_are_left(capability, width):
    with installed(passes=("flash",), capability=capability) as record:
        jax.eval_shape(jax.grad(lambda qkv: by_hand()(qkv).sum()), [normal(B, T, H, width)] * 3)
    assert f"heads of width {width}, and cuDNN takes 128" in record.to_json()["summary"]


@pytest.mark.parametrize(("batch", "fused_ones"), [(65_535, 1), (65_536, 0)])
def test_a_batch_that_cudnn_fails_on_is_left(batch, fused_ones):
    qkv = [jax.ShapeDtypeStruct((batch, T, H, D), np.float32)] * 3
    with installed(passes=("flash",)) as record:
        jax.eval_shape(jax.grad(lambda qkv: by_hand()(qkv).sum()), qkv)
    assert len(record.to_json()["changed"]) == fused_ones
    assert ("65536 examples" in record.to_json()["summary"]) == (not fused_ones)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda q, k, v: (q, k, v), None),
        (lambda q, k, v: (q, k, v.at[:, 128:].set(0)), "has another value"),
        (lambda q, k, v: (q, jax.lax.stop_gradient(k), v), "has another gradient"),
        (lambda q, k, v: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_gpus_kernel_is_held_against_the_original(monkeypatch, fault, reason):
    """The CPU's rounded code stands for cuDNN's, with a fault planted in it."""
    kernel, shapes = flash._kernel, []

    def faulty(dtype, _, form, *qkv, **options):
        shapes.append(qkv[0].shape)
        return kernel(dtype, False, form, *fault(*qkv), **options)

    monkeypatch.setattr(flash, "_kernel", faulty)
    monkeypatch.setattr(comparison, "_verdicts", {})
    qkv = [jax.ShapeDtypeStruct((32, 1030, 2, 64), np.float32)] * 3
    with installed(passes=("flash",), capability=(9, 0), tolerance=0.05) as record:
        jax.eval_shape(jax.grad(lambda qkv: by_hand()(qkv).sum()), qkv)
    assert shapes[0] == (4, 134, 2, 64)
    reasons = [row["reason"] for row in record.to_json()["left"]]
    assert [f"cuDNN's kernel {reason}" in each for each in reasons] == [True] * bool(reason)
