"""Users' scripts, unmodified."""

import sys
import zipfile

import pytest

from jaxrig.rank import script
from jaxrig.util.errors import UsageError

pytestmark = pytest.mark.processes

WHO_AM_I = """
import atexit, sys
import helper
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path[0], helper.__file__)
atexit.register(print, "at exit")
sys.exit(int(sys.argv[1]))
"""
AS_UNDER_PYTHON = {
    "argparse": (
        "import argparse\np = argparse.ArgumentParser()\n"
        "p.add_argument('--json')\nprint(p.parse_args(), p.prog)",
        ["--json", "a b"],
    ),
    "argparse-help": ("import argparse\nargparse.ArgumentParser().parse_args()", ["--help"]),
    "absl": (
        "from absl import app, flags\nN = flags.DEFINE_integer('n', 1, '')\n"
        "app.run(lambda argv: print(N.value, argv))",
        ["--n=3", "rest"],
    ),
    "hydra": (
        "import hydra\n@hydra.main(config_path='conf', config_name='own', version_base=None)\n"
        "def main(config): print(config)\nmain()",
        ["rate=2"],
    ),
    "multiprocessing": (
        "import multiprocessing as mp\ndef square(x): return x * x\nif __name__ == '__main__':\n"
        "    for way in ('fork', 'spawn', 'forkserver'):\n"
        "        with mp.get_context(way).Pool(1) as pool: print(pool.map(square, [2, 3]))",
        [],
    ),
    "exit-message": ("import sys\nprint('out')\nsys.exit('no good')", []),
}


def same_as_python(cli, words):
    plain = cli.spawn([sys.executable, *words]).finish()
    ours = cli("launch.processes=1", "--", *words)
    assert plain.out
    assert (ours.code, ours.out.replace("[rank 0] ", "")) == (plain.code, plain.out)


@pytest.mark.parametrize("words", ["pkg/job.py 0 -- x=1", "pkg/job.py 3", "-m pkg.job 0 -h"])
def test_a_script_or_module_sees_what_it_would_under_python(cli, words):
    cli.write("pkg/job.py", WHO_AM_I)
    cli.write("pkg/helper.py", "")
    cli.write("helper.py", "")
    same_as_python(cli, words.split())


@pytest.mark.parametrize("kind", AS_UNDER_PYTHON)
def test_a_script_of_each_kind_behaves_as_under_python(cli, kind):
    code, arguments = AS_UNDER_PYTHON[kind]
    cli.write("src/conf/own.yaml", "rate: 1\n")
    same_as_python(cli, [cli.write("src/job.py", code), *arguments])


def test_a_zip_file_runs(cli):
    with zipfile.ZipFile(cli.folder / "job.pyz", "w") as archive:
        archive.writestr("__main__.py", "import sys; print(sys.argv, __name__)")
    same_as_python(cli, ["job.pyz", "1"])


def test_a_traceback_is_shown_once_and_logged_and_the_scripts_hook_runs(cli):
    code = "import sys\nsys.excepthook = lambda kind, *_: print('hook', kind.__name__)\n1 / 0"
    result = cli("run_dir=out", "--", cli.write("job.py", code))
    assert (result.code, result.err.count("Traceback")) == (1, 1)
    assert "hook ZeroDivisionError" in result.out
    assert any("1 / 0" in log.read_text() for log in cli.folder.glob("out/*.log"))


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("start.sh", "echo hello", "shell script"),
        ("start", "#!/usr/bin/env bash\necho hello", "shell script"),
        ("bash", None, "is a shell"),
        ("torchrun", None, "is a program"),
        ("/bin/true", None, "is a program"),
        ("work.ipynb", "{}", "notebook"),
    ],
)
def test_what_is_not_python_is_refused_by_name(tmp_path, monkeypatch, name, text, kind):
    monkeypatch.chdir(tmp_path)
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=kind):
        script.command((name, "train.py"))


def test_an_option_that_does_nothing_for_a_script_says_so(cli):
    words = ("train.steps=5", "checkpoint.dir=saves", "precision=bf16", "launch.processes=1")
    said = cli(*words, "--", cli.write("job.py", "")).ok().err
    assert "train.steps, checkpoint.dir: no effect on a script" in said
    assert "precision: no effect on a script's own code" in said
    assert "launch.processes" not in said
