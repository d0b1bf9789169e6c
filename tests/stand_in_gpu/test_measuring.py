"""`bench`, `tune`, traces and the GPU report on the stand-in driver. No time is looked at."""

import sys

import pytest

from support import RANKS, ROOT, stand_in

pytestmark = [pytest.mark.stand_in, pytest.mark.slow]
BRIEF = ("bench.trials=2", "bench.steps=2", "bench.warmup=0")


def called(folder, rank=0):
    return {name for name, *_ in stand_in.calls(folder, rank)}


def test_the_gpu_report_runs_its_parts(cli, gpus, workload):
    """`explain` needs kernels in the trace, and `ceilings` true sums: both must say so."""
    report = [sys.executable, ROOT / "benchmarks/gpu_report.py"]
    parts = "--part=run,trace,ceilings,precision,arms"
    result = cli.spawn([*report, parts, *workload, *BRIEF], **gpus(1)).finish()
    found = cli.read("outputs/gpu-report.json")
    statuses = {name: part["status"] for name, part in found["parts"].items()}
    expected = dict.fromkeys(["run", "run_plan", "trace", "precision", "arms", "plan"], "ok")
    assert statuses == expected | {
        "explain": "failed with code 2",
        "ceilings": "failed with code 1",
    }
    assert "no kernel ran" in result.err
    assert "matmul gave a wrong result" in result.err
    assert (found["platform"], result.code) == ("gpu", 1)
    assert all(found["run"][side]["peak_bytes"] for side in ("measured", "planned"))
    assert "failed" not in [arm["verdict"] for arm in found["arms"]]


def test_bench_times_two_ranks(cli, gpus, workload):
    result = cli("bench", "--json", *workload, "nccl=none", *BRIEF, **gpus(2)).json()
    assert result["platform"] == "gpu"
    assert [arm["step_seconds"] > 0 for arm in result["arms"]] == [True, True]


def test_two_ranks_load_the_programs_that_a_trial_has_kept(cli, gpus, workload):
    kept = []
    for _ in range(2):
        environ = gpus(2, log=cli.folder) | {"JAXRIG_PROGRAMS": "programs"}
        cli(*workload, "train.steps=2", **environ).ok()
        kept.append({path.name: path.stat().st_mtime_ns for path in cli.folder.glob("programs/*")})
    assert kept[0] == kept[1]
    assert kept[0].keys() >= {"step.rank-0", "step.rank-1", "init.rank-1"}
    assert "ncclAllReduce" in called(cli.folder, rank=1)


def test_tune_screens_by_compiling_for_the_hosts_own_gpu(cli, gpus, workload):
    sweep = "++xla.flags.xla_gpu_enable_triton_gemm=choice(true,false)"
    result = cli("tune", "--json", *workload, sweep, *BRIEF, **gpus(1)).json()
    assert list(result["dropped"].values()) == ["the same program as default"] * 2


def test_pgle_profiles_and_compiles_again(cli, gpus, workload):
    words = ("xla=pgle", "train.steps=8", "run_dir=out")
    cli(*workload, *words, **gpus(2, log=cli.folder)).ok()
    assert cli.read("out/summary.json")["last_step"] == 8
    assert any(name.startswith("cuptiSubscribe") for name in called(cli.folder, rank=1))


def test_the_ceilings_have_a_matmul_that_runs_as_fp8(cli, gpus):
    """`_rate` checks the numbers, so only its call is left of it."""
    code = """
        from types import SimpleNamespace as Fields
        from jaxrig.bench import ceilings
        ceilings._rate = lambda multiply, a, b, right: multiply(a, b).size and str(a.dtype)
        ceilings._MATMUL_SIZE["gpu"] = 256
        ceilings.channel = Fields(emit=lambda _, matmuls, collectives: print(*matmuls))
        config = Fields(gpu=Fields(name="hopper"))
        ceilings.measure(Fields(platform="gpu", devices=1, config=config))
    """
    result = cli("--", cli.write("job.py", code), **gpus(1, log=cli.folder)).ok()
    assert "float32 bfloat16 float16 float8_e4m3fn" in result.out
    assert "cublasLtMatmul" in called(cli.folder)


def test_a_scripts_trace_has_its_kernels_outside_cuda_graphs(cli, gpus):
    code = """
        import jax, numpy as np
        step = jax.jit(jax.grad(lambda w: jax.numpy.tanh(w @ w @ w @ w).sum()))
        for _ in range(10):
            step(np.ones((64, 64), np.float32))
    """
    script = cli.write("job.py", code)
    cli("profile=true", "run_dir=out", RANKS, "--", script, **gpus(2, log=cli.folder)).ok()
    assert len(list(cli.folder.glob("out/profile/rank-*/**/*.xplane.pb"))) == 2
    assert "cuGraphLaunch" not in called(cli.folder)
    assert called(cli.folder) & {"cuLaunchKernel", "cuLaunchKernelEx"}
