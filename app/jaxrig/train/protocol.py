"""What `run`, `bench` and `plan` need from a model, and the programs that they make of it."""

import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from hydra.errors import InstantiationException
from hydra.utils import get_object
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrig.config.layout import axis_sizes
from jaxrig.config.schema import MESH_AXES, Config
from jaxrig.config.sizing import Sizing
from jaxrig.rank import channel
from jaxrig.util import versions
from jaxrig.util.errors import UsageError


class Workload(Protocol):
    """Built as `Class(config=..., mesh=..., **workload_keys)`. It touches no device until it runs.

    Optional members, with their meanings in docs/workloads.md:

        flops_per_step, tokens_per_step, layer_parameters
        sizing                     a `Sizing` subclass, on the class
        load()                     a first state from files, or None
        metrics(state, batch)      `step`, with a dict of scalars as a third result
        evaluate(state, batch)     a loss, on each batch of validation_batches()
        position(step), seek(step, position), data_identity()
        fix_inputs()               a record that all ranks must share, and each checkpoint keeps
        unsaved_state              keys of the state that no checkpoint holds
        source_files()             files to keep beside the checkpoints
    """

    state_shapes: Any  # a pytree of jax.ShapeDtypeStruct, each with its sharding
    batch_shapes: Any

    def init(self, key: jax.Array) -> Any:
        """The first state. Pure."""

    def step(self, state: Any, batch: Any) -> tuple[Any, jax.Array]:
        """The next state and the loss. Pure."""

    def batch(self, step: int) -> Any:
        """The global batch of a step, from 1. Each rank indexes its share out of every leaf."""


def make_mesh(config: Config, devices: Sequence[Any]) -> Mesh:
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    sizes = [axis_sizes(config.parallel)[axis] for axis in MESH_AXES]
    return Mesh(np.array(ordered).reshape(sizes), MESH_AXES)


def _import_failure(target: str, cause: BaseException) -> UsageError:
    if broken := versions.broken_dependency(cause):
        return broken
    remedy = "name it as module.Class, importable from the current folder"
    if isinstance(cause, ModuleNotFoundError) and not f"{target}.".startswith(f"{cause.name}."):
        remedy = f"it imports {cause.name}: install that for {sys.executable}"
    return UsageError(f"cannot import workload._target_={target}: {cause}", remedy=remedy)


def find_factory(config: Config) -> Any:
    """What `workload._target_` names: a class, as a rule."""
    target = config.workload["_target_"]
    if not target.startswith("jaxrig."):
        sys.path.insert(0, os.getcwd())
    try:
        return get_object(target)
    except (ImportError, InstantiationException, ValueError) as error:
        raise _import_failure(target, error.__cause__ or error) from None


def build(config: Config, mesh: Mesh) -> Workload:
    arguments = dict(config.workload)
    target = arguments.pop("_target_")
    workload = find_factory(config)(config=config, mesh=mesh, **arguments)
    required = ("state_shapes", "batch_shapes", "init", "step", "batch")
    if missing := [name for name in required if not hasattr(workload, name)]:
        raise UsageError(
            f"{target} has no {', '.join(missing)}",
            remedy="implement jaxrig.Workload (docs/workloads.md)",
        )
    return workload


def sizing_of(workload: Workload) -> Sizing:
    named: Any = getattr(workload, "sizing", None)
    return named() if isinstance(named, type) and issubclass(named, Sizing) else Sizing()


def shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


def _check_hook(workload: Workload, name: str, *arguments: str) -> None:
    """A method with a hook's name is the hook."""
    try:
        inspect.signature(getattr(workload, name)).bind(*arguments)
    except TypeError:
        raise _not_a_hook(
            workload, name, f"cannot be called as {name}({', '.join(arguments)})"
        ) from None


def _not_a_hook(workload: Workload, name: str, fault: str) -> UsageError:
    return UsageError(
        f"{type(workload).__name__}.{name} {fault}",
        remedy="see docs/workloads.md for that hook; if it is a helper of your own, rename it",
    )


def _has_own_step(workload: Workload) -> bool:
    """Whether a subclass has a `step` that the inherited `metrics` would skip."""
    for owner in (workload, *type(workload).__mro__):
        members = getattr(owner, "__dict__", {})
        if "metrics" in members or "step" in members:
            return "metrics" not in members
    return False


def _with_metrics(workload: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
    if not callable(getattr(workload, "metrics", None)) or _has_own_step(workload):
        state, loss = workload.step(state, batch)
        return state, loss, {}
    _check_hook(workload, "metrics", "state", "batch")
    results = workload.metrics(state, batch)
    if not isinstance(results, tuple) or len(results) != 3:
        raise _not_a_hook(workload, "metrics", "does not return the state, the loss and a dict")
    return results


def step_program(workload: Workload, mesh: Mesh) -> Any:
    """The one definition of the step, so that what is planned is what runs.

    It takes the state, which is donated, and a batch. It gives the state, the loss and metrics.
    """

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array, dict[str, jax.Array]]:
        return _with_metrics(workload, state, batch)

    state, everywhere = shardings(workload.state_shapes), NamedSharding(mesh, PartitionSpec())
    return jax.jit(
        step,
        in_shardings=(state, shardings(workload.batch_shapes)),
        out_shardings=(state, everywhere, everywhere),
        donate_argnums=0,
    )


def init_program(workload: Workload) -> Any:
    """Each device makes only its own shard."""
    return jax.jit(workload.init, out_shardings=shardings(workload.state_shapes))


def loaded_state(workload: Any) -> Any:
    """The first state from files, or None where the workload has none."""
    if not callable(getattr(workload, "load", None)):
        return None
    _check_hook(workload, "load")
    state = workload.load()
    if state is None:
        return None
    expected: Any = jax.tree.structure(workload.state_shapes)
    if expected != jax.tree.structure(state):
        raise _not_a_hook(workload, "load", "returns a state that does not match state_shapes")

    def placed(shape: jax.ShapeDtypeStruct, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and leaf.sharding == shape.sharding:
            return leaf
        return on_devices(shape, leaf)

    return jax.tree.map(placed, workload.state_shapes, state)


def initial_state(workload: Workload, seed: int) -> Any:
    state = loaded_state(workload)
    return init_program(workload)(jax.random.key(seed)) if state is None else state


def on_devices(shape: jax.ShapeDtypeStruct, leaf: Any) -> jax.Array:
    """Each rank indexes its own share out of `leaf`, which may read no more than that."""
    return jax.make_array_from_callback(
        shape.shape, shape.sharding, lambda index: np.asarray(leaf[index], shape.dtype)
    )


def device_batch(workload: Workload, step: int) -> Any:
    return jax.tree.map(on_devices, workload.batch_shapes, workload.batch(step))


def note(text: str) -> None:
    """Tell the user once, whichever ranks call it."""
    if jax.process_index() == 0:
        channel.emit("note", text=text)


def diverged(cause: str) -> channel.Fatal:
    return channel.Fatal(
        f"training has diverged: {cause}. Nothing from then on was saved",
        remedy="lower train.learning_rate, and check the data; the same command resumes from the "
        "last checkpoint, if there is one",
    )


def count_parameters(workload: Workload) -> int | None:
    """The size of the state's `params` entry, where it has one."""
    state = workload.state_shapes
    params = state.get("params") if isinstance(state, dict) else getattr(state, "params", None)
    return None if params is None else sum(leaf.size for leaf in jax.tree.leaves(params))
