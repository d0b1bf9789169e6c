"""The adapters that import JAX. They are apart from the tables, which the launcher may read."""

from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrig.config.architecture import Architecture
from jaxrig.config.model import ModelConfig
from jaxrig.config.parameters import parameters
from jaxrig.llama import kernels, layers
from jaxrig.llama.sharding import names_in
from jaxrig.workload.protocol import Workload, shardings


class Block(layers.Block):
    def __init__(
        self, model: ModelConfig, dtype: Any, tp: int, rngs: nnx.Rngs, cpu: bool = False
    ) -> None:
        super().__init__(model, dtype, tp, rngs, kernels.for_attention(model.attention, cpu))


class Head(layers.Head):
    def __init__(self, model: ModelConfig, dtype: Any, rngs: nnx.Rngs, cpu: bool = False) -> None:
        super().__init__(model, dtype, rngs, kernels.for_attention("xla", cpu))


def jit_step(workload: Workload, mesh: Mesh) -> Any:
    """The workload's `step` alone, without its metrics."""
    state = shardings(workload.state_shapes)
    return jax.jit(
        workload.step,
        in_shardings=(state, shardings(workload.batch_shapes)),
        out_shardings=(state, NamedSharding(mesh, PartitionSpec())),
        donate_argnums=0,
    )


def spec_of(path: tuple[Any, ...]) -> PartitionSpec:
    """Where the vocabulary divides."""
    sizes: Any = dict.fromkeys(("vocab", "layers", "heads", "kv_heads", "mlp_width"), 1)
    names = names_in(path)
    table = parameters(Architecture(**sizes, width=2, rope_theta=1, qkv_bias=True))
    axes = next((each.axes for each in table if set(each.path[-2:]) <= set(names)), ())
    return PartitionSpec("pp", *axes) if "layers" in names else PartitionSpec(*axes)
