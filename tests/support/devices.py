"""The built-in model on eight CPU devices in this process."""

import jax

from jaxrig.train import protocol
from support import config_of

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# Each program runs once on a few numbers, so its machine code need not be optimized.
jax.config.update("jax_disable_most_optimizations", True)


def build(*words, devices=1):
    """With the GPU's matmul and attention code, unless the words say otherwise."""
    config = config_of("model.cpu_kernels=false", *words, devices=devices)
    return protocol.build(config, protocol.make_mesh(config, jax.devices()[:devices]))


def loss_and_gradients(model, params):
    placed = jax.device_put(params, protocol.shardings(model.state_shapes["params"]))
    batch = protocol.device_batch(model, 1)
    return jax.device_get(jax.jit(model.loss_and_gradients)(placed, batch))
