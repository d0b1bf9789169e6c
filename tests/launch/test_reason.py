"""The one line that stands for a dead process's log, in bench's and plan's tables."""

import subprocess
import sys

import pytest

from jaxrig.util.errors import last_error

CHECK = "Check failed: size > 0 (0 vs. 0)"
C_STACK = "*** Check failure stack trace: ***\n    @     0x7f3a2b1c  xla::gpu::Run()\n"
PYTHON_STACK = """Fatal Python error: Aborted

Stack (most recent call first):
  File "/lib/jax/_src/compiler.py", line 362 in backend_compile
  File "/home/train.py", line 9 in <module>

Extension modules: jaxlib.cpu_feature_guard, numpy._core._multiarray_umath (total: 2)
"""


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        (f"F1226 10:00:00.123456  77 gemm.cc:9] {CHECK}\n{C_STACK}", CHECK),
        (f"2030-01-01 10:00:00.123456: F external/xla/gemm.cc:9] {CHECK}", CHECK),
        (f" 10%|#  | 1/10F0000 00:00:1.5 77 gemm.cc:9] {CHECK}", CHECK),
        ("terminate called after throwing an instance of 'X'\n  what():  no room", "no room"),
        ("LLVM ERROR: out of memory\nstep 2", "LLVM ERROR: out of memory"),
        ("free(): invalid pointer", "free(): invalid pointer"),
        (
            "ValueError: caught\nstep 2",
            "Aborted in backend_compile (compiler.py:362), after: step 2",
        ),
    ],
)
def test_the_reason_for_an_abort_stands_above_its_stacks(said, reason):
    assert last_error(f"step 1\n{said}\n{PYTHON_STACK}") == reason


def test_no_line_of_a_stack_is_a_reason():
    assert last_error(f"no room\n{C_STACK}") == "no room"
    assert last_error(PYTHON_STACK.partition("first):")[2]) == "its log ends in a stack trace"


def test_this_pythons_own_report_of_a_crash_is_read():
    code = """if True:
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def step(): ctypes.memset(0, 0, 1)
        step()
    """
    child = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", code], capture_output=True, text=True
    )
    assert last_error(child.stderr) == "Segmentation fault in step (<string>:4)"
