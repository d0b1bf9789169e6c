"""Each private name that hooks/ uses is in the installed JAX.

To assign to one that has gone raises nothing, and the hook would then do nothing in silence.
"""

import ast
import importlib
import pkgutil

import pytest

from jaxrig.hooks import startup
from jaxrig.util.errors import UsageError
from support import ROOT

pytestmark = pytest.mark.every_jax


def private_names(source):
    """What it imports from jax._src, and each attribute that it takes of that."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jax._src"):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and rest.replace(".", "").isidentifier():
                names.add(f"{imported[first]}.{rest}")
    return names


def is_there(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_jax_has_every_name():
    files = (ROOT / "app/jaxrig/hooks").glob("*.py")
    names = {name for path in files for name in private_names(path.read_text())}
    assert "jax._src.pjit._pjit_call_impl_python" in names
    assert [name for name in sorted(names) if not is_there(name)] == []
    startup.check()


def test_a_name_that_has_gone_is_found(monkeypatch):
    monkeypatch.delattr(importlib.import_module("jax._src.xla_bridge"), "backends")
    names = private_names("from jax._src import xla_bridge as bridge\nbridge.backends = None")
    assert [name for name in names if not is_there(name)] == ["jax._src.xla_bridge.backends"]
    with pytest.raises(UsageError, match=r"has no jax\._src\.xla_bridge\.backends, which jaxrig"):
        startup.check()
