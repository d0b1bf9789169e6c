"""GPT-2 small in Flax Linen, with each layer's defaults."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from training import counting_tokens, options, train

VOCAB, WIDTH, HEADS, LAYERS, LENGTH, ROWS = 50257, 768, 12, 12, 1024, 16
if options.small:
    VOCAB, WIDTH, HEADS, LAYERS, LENGTH, ROWS = 64, 128, 2, 2, 64, 8
DTYPE = jnp.bfloat16 if options.by_hand else None


def flash(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


class Gpt(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCAB, WIDTH, dtype=DTYPE)
        x = embed(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), (LENGTH, WIDTH)).astype(x.dtype)
        mask = nn.make_causal_mask(tokens)
        attend = flash if options.by_hand else nn.dot_product_attention
        for _ in range(LAYERS):
            attention = nn.MultiHeadDotProductAttention(HEADS, DTYPE, attention_fn=attend)
            x += attention(nn.LayerNorm(dtype=DTYPE)(x), mask=mask)
            down, up = nn.Dense(WIDTH, dtype=DTYPE), nn.Dense(4 * WIDTH, dtype=DTYPE)
            x += down(nn.gelu(up(nn.LayerNorm(dtype=DTYPE)(x))))
        return embed.attend(nn.LayerNorm(dtype=DTYPE)(x)).astype(jnp.float32)


@jax.jit
def train_step(state, tokens):
    def loss_of(params):
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


params = jax.jit(Gpt().init)(jax.random.key(0), np.zeros((1, LENGTH), np.int32))
state = TrainState.create(apply_fn=Gpt().apply, params=params, tx=optax.adamw(3e-4))


def step(tokens):
    global state
    state, loss = train_step(state, tokens)
    return loss


train(lambda: counting_tokens(ROWS, LENGTH, VOCAB), step)
