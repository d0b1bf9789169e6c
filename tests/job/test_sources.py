"""Which scripts show that they are written for ranks. Nothing here runs one."""

import os
import random
import sys
import zipfile
from pathlib import Path

import pytest

from jaxrig.job import sources

RANKED = "import jax\nSHARD = jax.process_index()\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sign(files, words="job.py", python_path=""):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode("latin-1"))
    return sources.search(words.split(), python_path).sign


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import jax\njax.distributed.initialize()", "jax.distributed"),
        ("\nfrom jax import process_index as me", "jax.process_index"),
        ("import jax as j\ndef f(): return j.process_count()", "jax.process_count"),
        ("from common import jax\njax.host_id()", "jax.host_id"),
        ("\nfrom jax.experimental import multihost_utils", "jax.experimental.multihost_utils"),
        ("\njax.make_array_from_process_local_data(a, b)", "from_process_local_data"),
        ("import grain\ngrain.sharding.ShardByJaxProcess()", "ShardByJaxProcess"),
        ("\nfrom mpi4py import MPI", "mpi4py.MPI"),
        ("import os\nos.environ['RANK']", "RANK"),
        ("from os import getenv\ngetenv('LOCAL_RANK', 0)", "LOCAL_RANK"),
        ("import os\nos.getenv(key='LOCAL_RANK')", "LOCAL_RANK"),
        ("import os; e = os.environ\ne.get('WORLD_SIZE')", "WORLD_SIZE"),
        ("import os\nif 'SLURM_PROCID' in os.environ: pass", "SLURM_PROCID"),
        ("import os\nfor name in ('A', 'JAXRIG_RANK'): os.getenv(name)", "JAXRIG_RANK"),
        ("import os\nmap(os.environ.get, ['RANK'])", "RANK"),
        ("import utils\nutils.env_int('RANK')", "RANK"),
    ],
)
def test_a_sign_is_named_with_its_line(code, name):
    found = sign({"job.py": code})
    assert found.startswith("job.py:2 has ")
    assert found.endswith(name)


@pytest.mark.parametrize(
    "code",
    [
        "# jax.distributed.initialize()\n'''Reads os.environ[\"RANK\"].'''",
        "import os\nrank = RANK = LORA_RANK = int(os.environ['LORA_RANK'])",
        "import os\nconfig = {'RANK': 8}\nconfig['RANK'], config.get('RANK'), os.getenv(key)",
        "import os\nos.environ['RANK'] = '0'",
        "print('RANK', 'jax.process_index')",
        "process_count = args.process_count + server.host_id",
        "import jax\njax.pmap(f)(jax.local_device_count(), jax.devices())",
        "import flax, optax, orbax.checkpoint, multiprocessing, jaxrig.rank.main, not_installed",
        "from . import nothing\nfrom ... import less",
        "import sys\na = a\nsys.path.append(a), sys.path.append(f()), sys.path.append('\\0')",
        "def broken(:",
        "\0\xff",
        pytest.param("a" + ".b" * 100_000, id="deep"),
    ],
)
def test_what_is_no_sign(code):
    assert sign({"job.py": code, "unused.py": RANKED}) is None


@pytest.mark.parametrize(
    ("words", "files"),
    [
        ("job.py", {"job.py": "import a", "a.py": "import job\ndef f(): import lib.data"}),
        ("job.py", {"job.py": "from lib import *", "lib/__init__.py": "from .data import x"}),
        ("job.py", {"job.py": "import bad, lib.data", "bad.py": "("}),
        ("job.py", {"job.py": "import importlib; importlib.import_module('lib.data')"}),
        ("lib/job.py", {"lib/job.py": "import data"}),
        ("lib", {"lib/__main__.py": "import data"}),
        ("-m lib", {"lib/__main__.py": "from . import data"}),
        ("-m lib.data", {}),
        ("-m lib.deep.job --x", {"lib/deep/job.py": "from ..data import SHARD"}),
        ("job.py", {"job.py": "import setup, data", "setup.py": "import sys; sys.path += ['lib']"}),
    ],
)
def test_imports_are_followed(words, files):
    assert sign(files | {"lib/data.py": RANKED}, words) == "lib/data.py:2 has jax.process_index"


@pytest.mark.parametrize(
    "folder",
    [
        "'lib'",
        "os.path.join(os.path.dirname(os.path.abspath(__file__)), '..', 'lib')",
        "os.path.join(os.path.dirname(__file__), os.pardir, 'lib')",
        "str(Path(__file__).resolve().parent.parent / 'lib')",
        "f'{ROOT}/lib'",
        "os.getcwd() + '/lib'",
    ],
)
def test_a_folder_that_is_added_to_the_path_is_searched(folder):
    code = "import os, sys\nfrom pathlib import Path\nROOT = Path(__file__).parents[1]\n"
    code += f"sys.path.insert(0, {folder})\nimport data"
    assert sign({"bin/job.py": code, "lib/data.py": RANKED}, "bin/job.py")


def test_an_installed_package_counts_only_where_it_is_the_script():
    files = {"job.py": "import tool.data", "site-packages/tool/data.py": RANKED}
    assert not sign(files, python_path="site-packages")
    assert sign(files, "-m tool.data", python_path="site-packages")
    assert sign({"src/tool/data.py": RANKED}, python_path="src")


def test_an_editable_package_is_read_and_not_imported(monkeypatch):
    files = {"job.py": "import mine.data", "src/mine/__init__.py": "1 / 0"}
    assert not sign(files | {"src/mine/data.py": RANKED})
    monkeypatch.syspath_prepend(os.path.abspath("src"))
    assert sign({})
    assert "mine" not in sys.modules


def test_a_zip_file_is_read_and_a_pipe_is_not():
    with zipfile.ZipFile("job.pyz", "w") as archive:
        archive.writestr("__main__.py", "import data")
        archive.writestr("data.py", RANKED)
    os.mkfifo("pipe")
    assert (sign({}, "job.pyz"), sign({}, "pipe")) == (
        "job.pyz/data.py:2 has jax.process_index",
        None,
    )


def test_the_search_says_when_it_has_met_its_limit():
    assert not sign({"job.py": "import table", "table.py": RANKED + "#" * sources.MOST_BYTES})
    assert not sources.search(["job.py"]).whole


def test_no_text_breaks_the_search():
    words = ["import", "from", ".", "..", "job", "os", "sys.path.append(", "os.environ[", "'RANK'"]
    words += [*"])(,=*\n", "as"]
    chance = random.Random(5)
    for _ in range(1000):
        code = " ".join(chance.choices(words, k=chance.randint(1, 6)))
        assert not sign({"job.py": code}) or "'RANK'" in code
