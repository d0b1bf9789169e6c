"""Which settings a compile cannot judge."""

import pytest

from jaxrig.flags.check import Setting
from jaxrig.flags.environment import Environment
from jaxrig.plan import planner
from support import wait_for


def test_what_does_not_show_in_the_program_is_a_run_time_setting():
    flags = {"xla_gpu_autotune_level", "xla_gpu_cublas_fallback", "xla_gpu_flag_of_tomorrow"}
    variables = {"JAX_ENABLE_PGLE", "NCCL_P2P_LEVEL"}
    judged = {"xla_gpu_pipeline_all_gather", "xla_gpu_all_reduce_combine_threshold_bytes"}
    environment = Environment(
        flags=dict.fromkeys(flags | judged, Setting("1", "test")),
        variables=dict.fromkeys(variables | {"JAX_OPTIMIZATION_LEVEL"}, Setting("1", "test")),
    )
    assert set(planner.run_time_settings(environment)) == flags | variables


@pytest.mark.compiler
def test_sigterm_leaves_no_compiler_and_no_temporary_file(cli):
    (cli.folder / "tmp").mkdir()
    job = cli.start("plan", "model=llama2_7b", "xla=none,auto", TMPDIR=str(cli.folder / "tmp"))
    wait_for(lambda: "compiling" in job.output()[1] and len(cli.processes()) > 1)
    job.process.terminate()
    assert job.finish(10).code == 143
    cli.assert_no_process_left()
    assert not list(cli.folder.glob("tmp/*"))
