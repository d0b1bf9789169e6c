"""Your own model as a Workload: a flax.linen MLP, data parallel, on a made-up regression.

jaxrig run   workload._target_=examples.linen_mlp.Regression +workload.width=512
jaxrig bench workload._target_=examples.linen_mlp.Regression
jaxrig plan  workload._target_=examples.linen_mlp.Regression target.gpu=h100
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

FEATURES = 64
ROWS_PER_DEVICE = 256


class Mlp(nn.Module):
    width: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.gelu(nn.Dense(self.width, dtype=self.dtype)(x))
        return nn.Dense(1, dtype=self.dtype)(x)[:, 0].astype(jnp.float32)


class Regression:
    def __init__(self, config, mesh, width=256):
        self.model = Mlp(width, jnp.bfloat16 if config.precision.name == "bf16" else jnp.float32)
        self.optimizer = optax.adam(1e-3)
        self.rows = ROWS_PER_DEVICE * mesh.size

        def placed(spec):
            sharding = NamedSharding(mesh, spec)
            return lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        state = jax.eval_shape(lambda: self.init(jax.random.key(0)))
        self.state_shapes = jax.tree.map(placed(PartitionSpec()), state)
        self.batch_shapes = jax.tree.map(placed(PartitionSpec(mesh.axis_names)), self.batch(1))

        # Optional: these give tokens/s, MFU and the size of the combine thresholds.
        self.tokens_per_step = self.rows
        self.flops_per_step = 6 * self.rows * width * (FEATURES + 2 * width + 1)
        self.layer_parameters = width * (width + 1)

    def init(self, key):
        params = self.model.init(key, jnp.zeros((1, FEATURES)))
        return {"params": params, "optimizer": self.optimizer.init(params)}

    def step(self, state, batch):
        def loss_of(params):
            return jnp.mean((self.model.apply(params, batch["x"]) - batch["y"]) ** 2)

        loss, gradients = jax.value_and_grad(loss_of)(state["params"])
        updates, moments = self.optimizer.update(gradients, state["optimizer"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss

    def batch(self, step):
        x = np.random.default_rng(step).standard_normal((self.rows, FEATURES), np.float32)
        return {"x": x, "y": np.sin(x[:, 0]) + x[:, 1] * x[:, 2]}
