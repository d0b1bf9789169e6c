import os
from functools import partial
from importlib.util import find_spec

import pytest

from jaxrig.hardware import nvml
from support import H100, NO_GPU, Cli, stand_in

if find_spec("hypothesis"):  # a GPU host may lack it, and the GPU tests need none
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=200, database=None
    )
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not nvml.detect().gpus:
        pytest.skip(NO_GPU)


def pytest_sessionfinish(session):
    """In CI, a missing GPU is the only reason to skip."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None:  # a worker of xdist
        return
    others = [r for r in reporter.stats.get("skipped", []) if NO_GPU not in str(r.longrepr)]
    if others and os.environ.get("CI"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXRIG_CACHE_DIR", str(folder))
        patch.setenv("JAXRIG_PRESETS", str(folder / "no presets"))
        yield folder


@pytest.fixture
def cli(tmp_path, cache):
    cli = Cli(tmp_path, cache)
    yield cli
    cli.close()


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory, cache):
    cli = Cli(tmp_path_factory.mktemp("shared"), cache)
    yield cli
    cli.close()


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    """`host(gpu, gpu, ...)` is the environment in which the real nvidia-ml-py finds those GPUs."""
    folder = tmp_path_factory.mktemp("nvml")
    stand_in.build_nvml(folder)
    return partial(stand_in.environ, folder)


@pytest.fixture(scope="session")
def gpus(tmp_path_factory):
    """`gpus(2)` is the environment in which JAX itself starts on two H100s that compute nothing."""
    folder = tmp_path_factory.mktemp("driver")
    stand_in.build_driver(folder)

    def environ(count, kind=H100, **more):
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        found = stand_in.environ(folder, *[kind] * count, **{"nvlink": count} | more)
        return found | {"PYTHONPATH": path}

    return environ
