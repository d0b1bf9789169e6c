"""What a call of a step with many arrays takes the host under `rewrite=fsdp`, on CPU devices."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig.report import views
from jaxrig.rewrite.passes import Rewrites
from jaxrig.rewrite.settings import Settings
from jaxrig.util import units

ARRAYS, CALLS, DEVICES = 300, 100, 2
BATCH = np.ones((8, 16), np.float32)


def seconds_a_call(place: Callable[[Any], Any]) -> float:
    """Until the call returns, with the devices idle before it."""

    @jax.jit
    def step(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        gradient = jax.grad(lambda first: jnp.tanh(x @ first).sum())(weights[0])
        return [weights[0] - gradient, *(each + 1 for each in weights[1:])]

    weights, times = [place(np.ones((16, 16), np.float32)) for _ in range(ARRAYS)], []
    for _ in range(CALLS):
        jax.block_until_ready(weights)
        start = time.perf_counter()
        weights = step(weights, BATCH)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "own"), jax.P("own"))
    times = {
        "one device": seconds_a_call(jax.device_put),
        "sharded by hand": seconds_a_call(lambda array: jax.device_put(array, split)),
    }
    Rewrites(Settings(fsdp=True))
    ours = times["rewrite=fsdp"] = seconds_a_call(jax.device_put)
    rows = [[name, units.seconds(each), f"{ours / each:.2f}"] for name, each in times.items()]
    views.table(["step", "a call", "rewrite=fsdp over it"], rows)
    print(f"Measured on CPU, with {ARRAYS} arrays on {DEVICES} devices.")


if __name__ == "__main__":
    main()
