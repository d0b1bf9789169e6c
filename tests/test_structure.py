"""A package imports only from those before it, and no modules import each other in a circle."""

import ast
import graphlib

from support import ROOT

ORDER = """util migrations report hardware config flags cluster hooks fp8 rewrite rank
data train llama workload job launch advice plan trace bench commands cli __main__""".split()  # noqa: SIM905
SOURCE = ROOT / "app/jaxrig"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): path
    for path in SOURCE.rglob("*.py")
    if path.name != "__init__.py"
}


def imports(path):
    """Of jaxrig's own modules, those inside functions included."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return {
        name.removeprefix("jaxrig.") for name in found if name.startswith("jaxrig.")
    } & MODULES.keys()


def place(module):
    return ORDER.index(module.partition(".")[0])


def test_imports_go_one_way():
    graph = {module: imports(path) for module, path in MODULES.items()}
    assert "cli" in graph["__main__"]
    backwards = [(a, b) for a in graph for b in graph[a] if place(b) > place(a)]
    assert backwards == [("config.schema", "llama.config")]  # the model brings its own sections
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


def test_only_hooks_has_jaxs_private_names():
    users = {module for module, path in MODULES.items() if "jax._src" in path.read_text()}
    outside = {module for module in users if not module.startswith("hooks.")}
    assert "hooks.steps" in users
    assert outside <= {"job.rank_signs"}  # it looks for one in a script's text
