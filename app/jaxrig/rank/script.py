"""Run a user's script or module in this process, as `python` would."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

from jaxrig.util.errors import UsageError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "srun", "uv", "poetry")


def _first_line(path: str) -> bytes:
    if not os.path.isfile(path):  # reading a pipe would empty it
        return b""
    try:
        with open(path, "rb") as file:
            return file.readline(256)
    except OSError as error:
        raise UsageError(
            f"cannot read the script {path}: {error.strerror}", remedy="check its permissions"
        ) from None


def _refuse_other_programs(path: str) -> None:
    """jaxrig joins the job from inside the script's own Python, which these do not have."""
    name, first = os.path.basename(path), _first_line(path)
    runs_it = first[2:].decode(errors="replace").split() if first.startswith(b"#!") else []
    by_shell = any(os.path.basename(word) in _SHELLS for word in runs_it)
    is_shell = name in _SHELLS and not os.path.isdir(path)
    if is_shell or name.endswith(_SHELL_SUFFIXES) or (by_shell and not name.endswith(".py")):
        raise UsageError(
            f"{path} is a shell{'' if is_shell else ' script'}, and jaxrig runs Python",
            remedy="run the shell script itself, and in it write `jaxrig run -- train.py` in "
            "place of `python train.py`",
        )
    if name.endswith(".ipynb"):
        raise UsageError(
            f"{path} is a notebook",
            remedy=f"make it a script: jupyter nbconvert --to script {path}",
        )
    if first.startswith(b"\x7fELF") or (name in _LAUNCHERS and not os.path.exists(path)):
        raise UsageError(
            f"{path} is a program, and not a Python script",
            remedy="jaxrig starts the processes: write -- script.py args, or -- -m module args",
        )


def command(words: tuple[str, ...]) -> tuple[str, ...]:
    """The words after `--`, checked, and without a `python` typed out of habit."""
    if words and os.path.basename(words[0]).rstrip("0123456789.") == "python":
        words = words[1:]
    words = words[1:] if words[:1] == ("-u",) else words
    if words in ((), ("-m",)) or (words[0].startswith("-") and words[0] != "-m"):
        raise UsageError(
            "there is no script after --", remedy="write -- script.py args, or -- -m module args"
        )
    if words[0] == "-m":
        return words
    _refuse_other_programs(words[0])
    if not os.path.exists(words[0]):
        raise UsageError(
            f"there is no script {words[0]} in {os.getcwd()}",
            remedy="check the path; in the container, keep scripts under scripts/",
        )
    return words


def _run(words: tuple[str, ...]) -> None:
    # The script's globals outlive its last line, for threads, pickling and exit handlers.
    main = types.ModuleType("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.modules["_jaxrig_rank"], sys.modules["__main__"] = sys.modules["__main__"], main
    # This private function is the very one that the interpreter calls for -m and for a folder.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        sys.path.insert(0, os.getcwd())
        run_as_main(words[1])
        return
    sys.argv = list(words)
    path = os.path.abspath(words[0])
    if pkgutil.get_importer(path):  # a folder or a zip file
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", path)
    main.__dict__.update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), main.__dict__)


def run(words: tuple[str, ...]) -> None:
    """Returns if the script ends well. A child of `os.fork()` ends here, as under python."""
    pid = os.getpid()
    try:
        _run(words)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    if os.getpid() != pid:
        sys.exit()
