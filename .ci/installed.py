"""`installed.py JAX_VERSION` fails unless that JAX is there, and all of jaxrig imports on it."""

import importlib
import pkgutil
import sys
from importlib.metadata import version

import jaxrig

found, expected = (version("jax"), version("jaxlib")), sys.argv[1]
if found != (expected, expected):
    sys.exit(f"the install gave jax and jaxlib {found}, and CI is meant to test {expected} there")
for module in pkgutil.walk_packages(jaxrig.__path__, "jaxrig."):
    if module.name != "jaxrig.__main__":
        importlib.import_module(module.name)
