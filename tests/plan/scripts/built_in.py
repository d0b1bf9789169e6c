"""The built-in model as a script. Its arguments are overrides."""

import sys

import jax

from jaxrig.config.arms import Arm
from jaxrig.config.overrides import parse
from jaxrig.plan import planner
from jaxrig.train import protocol

config = planner.job_of(Arm("", parse(sys.argv[1:])), {}).config
mesh = protocol.make_mesh(config, jax.devices())
workload = protocol.build(config, mesh)
state = protocol.initial_state(workload, seed=0)
step = jax.jit(workload.step, donate_argnums=0, out_shardings=(protocol.shardings(state), None))
for number in range(1, 11):
    state, loss = step(state, protocol.device_batch(workload, number))
