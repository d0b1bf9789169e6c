"""`jaxrig explain`: where the time of a traced run went."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from jaxrig.commands.invocation import Invocation
from jaxrig.job import files
from jaxrig.report.explain import page, show
from jaxrig.trace import find
from jaxrig.trace.checks import CUDA_GRAPHS
from jaxrig.trace.explanation import Explanation, explain, scheduler_profile
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say, warn

_SUMMARY_KERNELS = 5


def _takes_results(folder: Path) -> bool:
    if (folder / "pgle.pb").exists() and not (folder / "explain.json").exists():
        return False
    users_own = files.foreign_results(folder, "explain.json", "explain.html")
    return os.access(folder, os.W_OK) and not users_own


def _write(result: Explanation, traces: Mapping[int, Path]) -> None:
    """Beside a run's traces. Another's folder is left as it is."""
    first = next(iter(traces.values()))
    run_dir = find.run_dir_of(first)
    if run_dir and _takes_results(run_dir / "profile"):
        folder = run_dir / "profile"
    else:
        folder = paths.new_run_dir("explain")
    paths.write_json(folder / "explain.json", result)
    paths.write_text(folder / "explain.html", page(result))
    say(f"page: {folder / 'explain.html'}")
    # The slowest rank waits least, so its collectives show their own times.
    measured = traces.get(result["slowest_rank"] or 0, first)
    named = all(advice["kind"] != CUDA_GRAPHS for advice in result["advice"])
    if result["platform"] == "gpu" and named and (profile := scheduler_profile(measured)):
        (folder / "pgle.pb").write_bytes(profile)
        flag = f"++xla.flags.xla_gpu_pgle_profile_file_or_directory_path={folder / 'pgle.pb'}"
        say(f"to have XLA schedule by these times (PGLE): {shlex.quote(flag)}")
    if first.parent.parent.parts[-2:] == ("plugins", "profile"):
        logs = run_dir / "profile" if run_dir else first.parents[3]
        say(f"the whole trace: pip install xprof, then xprof --logdir {shlex.quote(str(logs))}")
        say("  or open the .trace.json.gz file there at ui.perfetto.dev")


def _save(result: Explanation, traces: Mapping[int, Path]) -> None:
    try:
        _write(result, traces)
    except (OSError, UsageError) as error:  # the result has been printed
        warn(f"there is no page: {error}")


def after_run(run_dir: Path, started: float) -> None:
    """The end of a run with profile=true. Nothing here may fail a run that has finished."""
    try:
        taken = run_dir.glob("profile/rank-*/**/*.xplane.pb")
        if not any(trace.stat().st_mtime >= started for trace in taken):
            warn("profile=true took no trace: that needs a jitted step that runs 3 times or more")
            return
        traces = find.traces(run_dir)
        result = explain(traces)
    except (OSError, UsageError) as error:
        warn(f"the trace cannot be explained: {error}")
        return
    print()
    show(result, _SUMMARY_KERNELS)
    _save(result, traces)


def main(invocation: Invocation) -> int:
    assert invocation.path is not None
    traces = find.traces(Path(invocation.path).expanduser().absolute())
    result = explain(traces)
    if invocation.json:
        print(paths.to_json({key: value for key, value in result.items() if key != "timelines"}))
    else:
        show(result)
    _save(result, traces)
    return 0
