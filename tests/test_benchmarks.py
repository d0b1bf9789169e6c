"""The drivers in benchmarks/, as far as they run without PyTorch."""

import runpy
import sys

from support import ROOT

REPORT = runpy.run_path(str(ROOT / "benchmarks/gpu_report.py"))


def test_a_part_of_the_report_that_fails_or_overruns_is_recorded_as_such():
    def outcome(code):
        done = REPORT["part"]("name", 5, [sys.executable, "-u", "-c", code])
        return done["status"], done["result"]

    assert outcome("print('[1]')") == ("ok", [1])
    assert outcome("print('why'); exit(3)") == ("failed with code 3", "why\n")
    assert outcome("print('so far'); import time; time.sleep(600)") == ("out of time", "so far\n")


def test_the_report_refuses_to_pass_a_cpu_off_as_a_gpu(cli):
    command = [sys.executable, ROOT / "benchmarks/gpu_report.py", "--python", sys.executable]
    result = cli.spawn(command).finish()
    assert (result.code, "no NVIDIA GPU" in result.err) == (2, True)
