"""ResNet-50 in Flax NNX, with each layer's defaults."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from training import options, random, train

BLOCKS, CHANNELS, PIXELS, CLASSES, ROWS = (3, 4, 6, 3), 64, 224, 1000, 256
if options.small:
    BLOCKS, CHANNELS, PIXELS, CLASSES, ROWS = (1, 1), 16, 32, 4, 16
DTYPE = jnp.bfloat16 if options.by_hand else None
rngs = nnx.Rngs(0)


def convolution(inputs, outputs, size, stride=1):
    return nnx.Sequential(
        nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, dtype=DTYPE, rngs=rngs),
        nnx.BatchNorm(outputs, dtype=DTYPE, rngs=rngs),
    )


class Bottleneck(nnx.Module):
    def __init__(self, inputs, middle, stride):
        self.path = nnx.Sequential(
            convolution(inputs, middle, 1),
            nnx.relu,
            convolution(middle, middle, 3, stride),
            nnx.relu,
            convolution(middle, 4 * middle, 1),
        )
        self.shortcut = nnx.Sequential(lambda x: x)
        if inputs != 4 * middle:
            self.shortcut = convolution(inputs, 4 * middle, 1, stride)

    def __call__(self, x):
        return nnx.relu(self.path(x) + self.shortcut(x))


def resnet():
    parts = [convolution(3, CHANNELS, 7, 2), nnx.relu]
    parts.append(lambda x: nnx.max_pool(x, (3, 3), (2, 2), "SAME"))
    width = CHANNELS
    for stage, count in enumerate(BLOCKS):
        middle = CHANNELS * 2**stage
        for block in range(count):
            parts.append(Bottleneck(width, middle, 2 if stage and not block else 1))
            width = 4 * middle
    head = nnx.Linear(width, CLASSES, dtype=DTYPE, rngs=rngs)
    return nnx.Sequential(*parts, lambda x: x.mean((1, 2)), head)


@nnx.jit
def train_step(model, optimizer, images, labels):
    def loss_of(model):
        logits = model(images).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def next_batch():
    """Noise that is a little brighter for each class."""
    labels = random.integers(0, CLASSES, ROWS).astype(np.int32)
    noise = random.standard_normal((ROWS, PIXELS, PIXELS, 3), np.float32)
    return noise + (0.1 * labels[:, None, None, None]).astype(np.float32), labels


model = resnet()
optimizer = nnx.Optimizer(model, optax.sgd(0.003, 0.9), wrt=nnx.Param)
train(next_batch, lambda batch: train_step(model, optimizer, *batch))
