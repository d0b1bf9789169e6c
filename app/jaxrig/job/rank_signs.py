"""What in a Python file shows that it is written for several processes.

The syntax tree is read, and names are followed to their imports. So a comment, `args.host_id` or
the rank of a LoRA is no sign, and `from jax import process_index as me` is one.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

# Many a script for one device has these, if only to log them.
_COUNTING = (
    *("jax.process_index", "jax.process_indices", "jax.process_count"),
    *("jax.host_id", "jax.host_ids", "jax.host_count"),
)
# Each stands for all that is under it too.
_NAMES = (
    "jax.distributed",
    "jax._src.distributed",
    *_COUNTING,
    "jax.make_array_from_process_local_data",
    "jax.experimental.multihost_utils",
    "keras.distribution.initialize",
    "mpi4py",
    "mpi4jax",
    "horovod",
)
_IN_ANY_MODULE = {"multihost_utils", "ShardByJaxProcess", "split_for_jax_process"}
_VARIABLES = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    *("JAXRIG_RANK", "JAXRIG_PROCESSES", "JAXRIG_LOCAL_RANK"),
    *("SLURM_PROCID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
    *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    *("JAX_PROCESS_ID", "JAX_NUM_PROCESSES", "PROCESS_ID"),
}
_READERS = ("os.getenv", "os.environ.get", "os.environ.setdefault")


class Sign(NamedTuple):
    line: int
    name: str


class Names:
    """The full name of what an expression refers to, by the file's imports and plain aliases."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        self._aliases: dict[str, str] = {}
        for node in nodes:
            if isinstance(node, ast.Import):
                self._aliases |= {each.asname: each.name for each in node.names if each.asname}
            elif isinstance(node, ast.ImportFrom):
                for each in node.names:
                    self._aliases[each.asname or each.name] = f"{node.module}.{each.name}"
                self._aliases.pop("jax", None)  # from common import jax
            elif isinstance(node, ast.Assign) and self.of(node.value) == "os.environ":
                self._aliases[self.of(node.targets[0])] = "os.environ"

    def of(self, node: ast.AST) -> str:
        """Empty for an expression that is no name."""
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id, node.id)
        if isinstance(node, ast.Attribute):
            return f"{self.of(node.value)}.{node.attr}"
        return ""


def _is_sign(name: str) -> bool:
    if name.rpartition(".")[2] in _IN_ANY_MODULE:
        return True
    return any(name == each or name.startswith(f"{each}.") for each in _NAMES)


def _of_names(nodes: list[ast.AST], names: Names) -> Iterator[Sign]:
    for node in nodes:
        if isinstance(node, ast.Import):
            used = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            used = [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Attribute):
            used = [names.of(node)]
        else:
            continue
        yield from (Sign(node.lineno, name) for name in used if _is_sign(name))


def _key_read(node: ast.AST, names: Names) -> ast.expr | None:
    """The name of the environment's variable that this node reads."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        if names.of(node.value) == "os.environ":
            return node.slice
    elif isinstance(node, ast.Compare) and names.of(node.comparators[0]) == "os.environ":
        return node.left
    elif isinstance(node, ast.Call):
        given = [*node.args, *(each.value for each in node.keywords)]
        if given and names.of(node.func) in _READERS:
            return given[0]
        if given and names.of(given[0]) in _READERS:  # map(os.getenv, names)
            return given[-1]
    return None


def _possible_keys(node: ast.AST) -> list[ast.expr]:
    """Where a name may stand that is handed to a loop or a function, which then reads it."""
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return node.elts
    if isinstance(node, ast.Assign):
        return [node.value]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.args[:1]
    return []


def _of_variables(nodes: list[ast.AST], names: Names) -> Iterator[Sign]:
    keys = []
    for node in nodes:
        if key := _key_read(node, names):
            keys.append(key)
        elif isinstance(node, ast.Call) and "env" in names.of(node.func).lower().split(".")[-1]:
            keys += [each for each in node.args[:1] if isinstance(each, ast.Constant)]  # env_int()
    if not all(isinstance(key, ast.Constant) for key in keys):
        keys += [key for node in nodes for key in _possible_keys(node)]
    for key in keys:
        if isinstance(key, ast.Constant) and key.value in _VARIABLES:
            yield Sign(key.lineno, f"the variable {key.value!s}")


def first(nodes: list[ast.AST], names: Names, strong: bool) -> Sign | None:
    """`nodes` are all of one file. `strong`: only a sign that does more than count processes."""
    signs = [*_of_names(nodes, names), *_of_variables(nodes, names)]
    return min((each for each in signs if not (strong and each.name in _COUNTING)), default=None)
