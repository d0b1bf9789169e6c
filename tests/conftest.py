import os
import sys
from collections import Counter
from functools import partial
from importlib.util import find_spec

import pytest
from filelock import FileLock

from jaxrig.hardware import nvml
from support import NO_GPU, QUICK_COMPILES, SMALL_H100, Cli, stand_in
from support.in_process import InProcess

if find_spec("hypothesis"):  # a GPU host may lack it, and the GPU tests need none
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=200, database=None
    )
    settings.load_profile("seeded")

# Where this is set, each launcher and rank would compile jaxrig, and maybe JAX, from source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# JAX keeps only what took a second to compile, and few of the tests' programs do.
KEPT_COMPILE_SECONDS = 0.1
# About what a test with that marker takes. Only the order of the files depends on it.
TYPICAL_SECONDS = {"stand_in": 30, "compiler": 15, "ranks": 8, "processes": 1}
SLOW_FACTOR = 3


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    seconds = Counter()
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        typical = max((TYPICAL_SECONDS.get(name, 0) for name in markers), default=0)
        seconds[item.path] += typical * (SLOW_FACTOR if "slow" in markers else 1)
    items.sort(key=lambda item: -seconds[item.path])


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


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """`common(name, build)` is a folder of all the session's workers, which the first one fills."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def common(name, build=lambda folder: None):
        folder, built = root / name, root / f"{name}.built"
        with FileLock(root / f"{name}.lock"):
            if not built.exists():
                folder.mkdir(exist_ok=True)
                build(folder)
                built.touch()
        return folder

    return common


@pytest.fixture(scope="session", autouse=True)
def cache(common):
    """Compiled programs, XLA's answers about flags, and tokens."""
    folder = common("cache")
    if "jax" in sys.modules:  # the chosen tests compile in this process too
        config = sys.modules["jax"].config
        config.update("jax_compilation_cache_dir", str(common("programs")))
        config.update("jax_persistent_cache_min_compile_time_secs", KEPT_COMPILE_SECONDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXRIG_CACHE_DIR", str(folder))
        patch.setenv("JAXRIG_PRESETS", str(folder / "no presets"))
        yield folder


def _cli(request, folder, cache):
    cli, marked = Cli(folder, cache), request.node.get_closest_marker
    on_cpu_ranks = marked("ranks") or marked("scheduler")
    if on_cpu_ranks and not (marked("gpu") or marked("stand_in")):
        cli.environ[QUICK_COMPILES] = "1"
        cli.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = str(KEPT_COMPILE_SECONDS)
    return cli


@pytest.fixture
def cli(request, tmp_path, cache):
    cli = _cli(request, tmp_path, cache)
    yield cli
    cli.close()


@pytest.fixture
def no_ranks(tmp_path, cache):
    """As `cli`, and in its folder, but with no new process: for what starts no rank."""
    return InProcess(tmp_path, cache)


@pytest.fixture(scope="module")
def shared_cli(request, tmp_path_factory, cache):
    cli = _cli(request, tmp_path_factory.mktemp("shared"), cache)
    yield cli
    cli.close()


@pytest.fixture(scope="session")
def host(common):
    """`host(gpu, gpu, ...)` is the environment in which the real nvidia-ml-py finds those GPUs."""
    return partial(stand_in.environ, common("nvml", stand_in.build_nvml))


@pytest.fixture(scope="session")
def gpus(common):
    """`gpus(2)` is the environment in which JAX itself starts on two H100s that compute nothing.

    They have little memory. XLA's allocator fills a table on the host, of 8 bytes for each 256 of
    its pool, and for 80 GiB that takes 2 GB and five seconds in each rank.
    """
    folder = common("driver", stand_in.build_driver)

    def environ(count, kind=SMALL_H100, **more):
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        found = stand_in.environ(folder, *[kind] * count, **{"nvlink": count} | more)
        return found | {"PYTHONPATH": path}

    return environ
