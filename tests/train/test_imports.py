"""An import that fails gets the remedy for its own cause."""

import tomllib

import pytest

from jaxrig.util.versions import TESTED_JAX
from support import ROOT

ONE = "launch.processes=1"
BOUNDS = f"jax>={TESTED_JAX[0]},<={TESTED_JAX[-1]}"


def too_old(cli, package):
    """The environment in which that package asks JAX for a name that it does not have."""
    cli.write(f"site/{package}/__init__.py", "from jax import a_name_of_yesterday")
    return {"PYTHONPATH": str(cli.folder / "site")}


def test_the_package_allows_the_tested_range_of_jax_and_no_more():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert BOUNDS in project["dependencies"]


@pytest.mark.ranks
def test_a_flax_that_does_not_import_is_not_blamed_on_the_workloads_name(cli):
    result = cli(ONE, **too_old(cli, "flax"))
    result.refused("flax", "does not import on jax", "a_name_of_yesterday", BOUNDS)
    assert "_target_" not in result.err


@pytest.mark.ranks
def test_a_script_gets_that_remedy_too(cli):
    result = cli(ONE, "--", cli.write("job.py", "import optax"), **too_old(cli, "optax"))
    assert result.code == 1
    assert f"'{BOUNDS}' optax" in result.err.rpartition("remedy:")[2]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("target", "remedy"),
    [("mine.Model", "it imports absent: install that"), ("mien.Model", "name it as module.Class")],
)
def test_a_missing_library_is_told_from_a_wrong_name(cli, target, remedy):
    cli.write("mine.py", "import absent")
    cli(f"workload._target_={target}", ONE).refused(remedy)
