"""How far a step on GPT-2's published weights is from the same step in exact fp32.

    jaxrig run gpu=cpu rewrite=fast -- benchmarks/programs/published_gpt2.py

Its logits have learnt an offset of about -100, which leaves bf16 few digits for their differences.
The mean loss hides that, so each token's log-probability and the whole gradient are compared.
The weights are 0.5 GB, and come from the Hugging Face hub.
"""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"
LAYERS, HEADS, HEAD = 12, 12, 64
ROWS, LENGTH = 2, 128
TEXT = """\
The ferry leaves the north pier at seven in the morning, and in winter it is still dark when the \
ropes are taken in. Most of the passengers work on the island, in the school, the clinic or the \
yard where fishing boats are repaired. They sit in the same seats every day and say little until \
the coffee has been poured. The crossing takes forty minutes if the wind is from the west, and \
nearly an hour if it is not. Halfway over, the boat passes a line of rocks on which seals lie at \
low tide, and visitors go out on deck to take pictures of them. For many years the council has \
talked of building a bridge. Engineers came twice to drill into the sea bed, and each time they \
found that the mud was deeper than the maps had said. The people of the island are divided on the \
matter. Those with children would like to reach the hospital at any hour of the night, while the \
owners of the two shops fear that everyone would drive to the town to buy bread and milk. The \
captain, who will retire next spring, says that he has no opinion. He has made the trip more than \
thirty thousand times, and he keeps a notebook in which he writes down the weather, the number of \
cars, and anything unusual that he sees in the water. Last October he saw a whale, which followed \
the boat as far as the harbour wall before it turned back towards the open sea.
"""


def norm(params, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]


def linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def attention(qkv):
    parts = jnp.split(qkv, 3, -1)
    q, k, v = (part.reshape(ROWS, LENGTH, HEADS, HEAD).swapaxes(1, 2) for part in parts)
    scores = q @ k.swapaxes(-1, -2) / HEAD**0.5
    scores = jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -jnp.inf)
    return (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(ROWS, LENGTH, HEADS * HEAD)


def loss_of(params, tokens):
    """The mean loss, and the log-probability of each next token."""
    x = params["wte.weight"][tokens[:, :-1]] + params["wpe.weight"][:LENGTH]
    for number in range(LAYERS):
        layer = f"h.{number}"
        qkv = linear(params, f"{layer}.attn.c_attn", norm(params, f"{layer}.ln_1", x))
        x += linear(params, f"{layer}.attn.c_proj", attention(qkv))
        hidden = linear(params, f"{layer}.mlp.c_fc", norm(params, f"{layer}.ln_2", x))
        x += linear(params, f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    logits = norm(params, "ln_f", x) @ params["wte.weight"].T
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1)
    return -chosen.mean(), chosen


@jax.jit
def step(params, tokens):
    return jax.value_and_grad(loss_of, has_aux=True)(params, tokens)


def size_of(arrays):
    return np.sqrt(sum(np.square(array).sum(dtype=np.float64) for array in arrays))


weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
# The file also holds each layer's causal mask, as `attn.bias`.
params = {name: jnp.asarray(weights[name]) for name in weights if not name.endswith(".attn.bias")}
ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(TEXT).ids
tokens = np.array(ids[: ROWS * (LENGTH + 1)], np.int32).reshape(ROWS, LENGTH + 1)

(loss, chosen), gradient = jax.device_get(step(params, tokens))
with jax.default_matmul_precision("highest"):  # a stated precision is never rewritten
    (exact_loss, exact_chosen), exact = jax.device_get(step(params, tokens))

rms = np.sqrt(np.square(chosen - exact_chosen).mean())
error = size_of(gradient[name] - exact[name] for name in exact) / size_of(exact.values())
print(f"loss={loss:.6f} exact_loss={exact_loss:.6f}")
print(f"log-probabilities are off by {rms:.4f} rms, and the gradient by {error:.2%}")
