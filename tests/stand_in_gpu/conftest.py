import pytest

# A compile is most of a job's time, so this one trains as little as there can be.
ONE_MATRIX = """
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P

class Model:
    def __init__(self, config, mesh):
        whole, split = (NamedSharding(mesh, spec) for spec in (P(), P(mesh.axis_names)))
        self.state_shapes = jax.ShapeDtypeStruct((64, 64), np.float32, sharding=whole)
        self.batch_shapes = jax.ShapeDtypeStruct((64, 64), np.float32, sharding=split)
        self.tokens_per_step, self.flops_per_step, self.layer_parameters = 64, 2**20, 64 * 64

    def init(self, key):
        return jax.numpy.zeros((64, 64))

    def step(self, state, batch):
        loss, gradient = jax.value_and_grad(lambda w: (batch * w).sum())(state)
        return state - gradient, loss

    def batch(self, step):
        return np.ones((64, 64), np.float32)
"""


@pytest.fixture
def workload(cli):
    cli.write("one_matrix.py", ONE_MATRIX)
    return ("workload._target_=one_matrix.Model", "checkpoint.save=false")
