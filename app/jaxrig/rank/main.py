"""What runs first in a rank: `python -m jaxrig.rank.main SPEC_FD EVENT_FD GO_FD`."""

import atexit
import contextlib
import faulthandler
import importlib
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from jaxrig.hooks import startup
from jaxrig.rank import channel, ending, joining, script, script_environ
from jaxrig.rank.channel import FailureKind
from jaxrig.rank.spec import RankSpec
from jaxrig.util import versions
from jaxrig.util.errors import UsageError

_HANDLER_SECONDS = 2


def _abort(
    kind: FailureKind,
    code: int,
    what: str,
    reason: str = "",
    details: str = "",
    remedy: str | None = None,
) -> NoReturn:
    """Leave at once. A normal exit would wait at JAX's barrier for ranks that wait for this one.

    The launcher logs the details, and shows those of the rank that failed first.
    """
    channel.emit(
        "failed", kind=kind, code=code, what=what, reason=reason, details=details, remedy=remedy
    )
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    # The script's own exit handlers still run, as under python, but cannot hold the job up.
    startup.skip_barrier()
    if kind != "exited":  # a script that leaves on SIGTERM may save in one; the launcher decides
        threading.Timer(_HANDLER_SECONDS, os._exit, [code]).start()
    atexit._run_exitfuncs()
    os._exit(code)


def _abort_with_traceback(error: BaseException, spec: RankSpec) -> NoReturn:
    frames = error.__traceback__
    ours = (__file__, script.__file__, "<frozen runpy>")
    while frames and frames.tb_frame.f_code.co_filename in ours:
        frames = frames.tb_next
    details = "".join(traceback.format_exception(type(error), error, frames))
    # Not the traceback's last line, which may be a note. This `str` survives a faulty `__str__`.
    reason = str(traceback.TracebackException.from_exception(error)).strip().partition("\n")[0]

    def own_hook() -> None:
        if sys.excepthook is not sys.__excepthook__:
            with contextlib.suppress(BaseException):
                sys.excepthook(type(error), error.with_traceback(frames), frames)

    if spec.processes == 1:  # nobody waits, so it may take its time: it may be a debugger
        own_hook()
    else:
        atexit.register(own_hook)
    wanted_input = isinstance(error, EOFError) and "input(" in details
    remedy = None
    if broken := versions.broken_dependency(error):
        remedy = broken.remedy
    if spec.processes > 1 and (wanted_input or type(error).__name__ == "BdbQuit"):
        remedy = "only a single rank can read the keyboard: run it with launch.mode=per_node"
    _abort("raised", 1, f"raised {type(error).__name__}", reason, details, remedy)


def _refuse(error: UsageError) -> NoReturn:
    _abort("refused", 2, "refused to run", error.cause, f"error: {error}\n", error.remedy)


def _abort_unless_success(error: BaseException, spec: RankSpec) -> None:
    """Returns only for `sys.exit(0)`."""
    if isinstance(error, channel.Fatal):
        _abort("fatal", error.code, "ended the job", error.cause, f"{error.cause}\n", error.remedy)
    if isinstance(error, UsageError):
        _refuse(error)
    if isinstance(error, KeyboardInterrupt):
        _abort("killed", 128 + signal.SIGINT, "was interrupted")
    if not isinstance(error, SystemExit):
        _abort_with_traceback(error, spec)
    if isinstance(error.code, int):
        if code := error.code % 256:
            _abort("exited", code, f"exited with code {code}")
    elif error.code is not None:
        _abort("exited", 1, "exited with a message", str(error.code), f"{error.code}\n")


def _report_rewrites(line: str, record: dict[str, Any]) -> None:
    channel.emit("rewrites", line=line, record=record)


def _run(spec: RankSpec) -> None:
    if spec.cpus:
        os.sched_setaffinity(0, spec.cpus)
    environ = script_environ.watch(spec)
    at_end: list[Callable[[], object]] = []
    listed = os.environ.get(script_environ.GPUS)

    def start_backend(backends: Callable[[], Any]) -> Any:
        environ.freeze()
        return joining.start_backend(spec, listed, backends)

    def after_import() -> None:
        startup.check()
        startup.before_backend(start_backend)
        joining.join(spec)
        if spec.rewrite:
            from jaxrig.rewrite.passes import Rewrites

            at_end.append(Rewrites(spec.rewrite, _report_rewrites).finish)
        splits = spec.rewrite and spec.rewrite.splits
        if not spec.task and spec.devices > 1 and not splits:
            from jaxrig.rank import first_step

            first_step.watch_devices(spec, _refuse)
            if spec.automatic and spec.processes > 1:
                first_step.watch_examples(spec, _refuse)
        if spec.profile:
            from jaxrig.rank import profiler

            at_end.append(profiler.install(spec.run_dir, spec.rank).stop)

    startup.around_import(environ.before_import, after_import)
    if spec.task:
        module, function = spec.task.split(":")
        getattr(importlib.import_module(module), function)(spec)
    else:
        channel.each_beat(environ.look)
        at_end.append(environ.at_end)
        script.run(spec.script)
    for action in at_end:
        action()


def _wait_until_guarded(descriptor: int) -> None:
    """A launcher that dies before its guardian knows this rank closes the pipe without a word."""
    with open(descriptor, "rb", buffering=0) as launcher:
        if not launcher.read(1):
            os._exit(1)


def main() -> None:
    _wait_until_guarded(int(sys.argv[3]))
    with open(int(sys.argv[1]), "rb") as source:
        spec = pickle.load(source)  # written by the launcher that started this process
    faulthandler.enable(all_threads=False)
    faulthandler.register(channel.STACK_SIGNAL, all_threads=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    channel.connect(int(sys.argv[2]))
    ending.watch_signals()
    pid = os.getpid()
    try:
        _run(spec)
    except BaseException as error:
        if os.getpid() != pid:  # a child of os.fork() ends as it would under python
            raise
        _abort_unless_success(error, spec)
    ending.after_last_line()


if __name__ == "__main__":
    main()
