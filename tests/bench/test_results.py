"""Which arms are compared, and how, from made-up trials."""

import functools
import math
import shutil
from dataclasses import replace

import pytest

from jaxrig.bench import folders, results, tuning
from jaxrig.bench.trials import Entrant, Trial, enter, twins
from jaxrig.config.arms import Arm
from jaxrig.config.overrides import parse
from jaxrig.flags.check import Setting
from jaxrig.job.prepare import prepare
from jaxrig.job.site import joined
from support import clean_environ


@pytest.fixture(scope="module")
def entrant():
    stage = parse(["gpu=cpu", "xla=none", "launch.processes=1"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.environ", clean_environ())
        with joined(stage) as site:

            @functools.cache
            def entrant(words=""):
                overrides = parse([*map(str, stage), *words.split()])
                return Entrant(Arm(words, overrides), site, prepare(site, overrides))

            yield entrant


def judged(control, arm, loss):
    trials = [[Trial(step_seconds=2, losses=[4.0])] * 2, [Trial(step_seconds=1, losses=[loss])] * 2]
    result = results.bench([control, arm], trials, {})["arms"][1]
    return result["verdict"], result["losses_compared"]


@pytest.mark.parametrize(
    "other", ["+workload.width=32", "model.layers=1", "train.seed=7", "train.accumulate=2"]
)
def test_another_model_or_recipe_may_have_other_losses_but_no_nan(entrant, other):
    assert judged(entrant(), entrant(other), 9.0) == ("faster", False)
    assert judged(entrant(), entrant(other), math.nan)[0] == "wrong"


@pytest.mark.parametrize(("error", "verdict"), [(0.02, "faster"), (0.2, "wrong"), (None, "faster")])
def test_a_rewrite_is_judged_by_its_rounding_too(entrant, error, verdict):
    control = [Trial(step_seconds=2, losses=[4.0])] * 2
    rewritten = [Trial(step_seconds=1, losses=[4.0], rounding_error=error)] * 2
    arms = [entrant(), entrant("rewrite=fast")]
    result = results.bench(arms, [control, rewritten], {})["arms"][1]
    assert (result["verdict"], result["rounding_error"]) == (verdict, error)
    assert ("not measured" in (result["note"] or "")) == (error is None)


def test_the_same_global_batch_has_the_same_losses(entrant):
    whole, halves = (
        entrant("train.batch_per_device=2"),
        entrant("train.batch_per_device=1 train.accumulate=2"),
    )
    assert judged(whole, halves, 9.0) == ("wrong", True)


def test_devices_that_share_their_sequences_bring_fewer_of_them(entrant):
    def arm(words):
        return entrant(f"launch.processes=2 {words}")

    plain = arm("parallel.cp=1 train.batch_per_device=1")
    assert judged(plain, arm("parallel.cp=2 train.batch_per_device=1"), 9.0) == ("faster", False)
    assert judged(plain, arm("parallel.cp=2 train.batch_per_device=2"), 9.0) == ("wrong", True)


def test_a_quantized_base_is_another_model(entrant):
    arms = entrant("lora.rank=2"), entrant("lora.rank=2 lora.base=int8")
    assert judged(*arms, 9.0) == ("faster", False)


def test_a_workload_that_reports_another_batch_may_have_other_losses(entrant):
    trials = [[Trial(step_seconds=1, losses=[n], tokens_per_step=n)] * 2 for n in (4, 9)]
    arm = results.bench([entrant(), entrant("xla=cublas")], trials, {})["arms"][1]
    assert (arm["verdict"], arm["losses_compared"]) == ("faster", False)


def test_a_scripts_losses_do_not_depend_on_keys_that_it_never_reads(entrant):
    arms = [entrant(), entrant("train.seed=7 model.layers=1")]
    scripts = [replace(arm, job=replace(arm.job, script=("job.py",))) for arm in arms]
    assert judged(*scripts, 9.0) == ("wrong", True)


def test_fp8_has_a_tolerance_of_its_own(entrant):
    assert judged(entrant(), entrant("precision=bf16"), 4.15)[0] == "wrong"
    assert judged(entrant(), entrant("precision=fp8"), 4.15)[0] == "faster"
    assert judged(entrant(), entrant("precision=fp8"), 4.3)[0] == "wrong"


@pytest.mark.parametrize(
    ("flag", "twin"),
    [
        ("xla_gpu_enable_latency_hiding_scheduler", True),
        ("xla_gpu_exhaustive_tiling_search", False),
        ("xla_gpu_cublas_fallback", False),
        ("xla_cpu_enable_fast_math", False),
    ],
)
def test_one_program_is_one_arm_only_if_the_flags_that_differ_would_show_in_it(entrant, flag, twin):
    control = entrant()
    environment = replace(control.job.environment, flags={flag: Setting("true", "a test")})
    arm = replace(control, arm=Arm(flag, ()), job=replace(control.job, environment=environment))
    assert bool(twins([control, arm], ["one", "one"])) == twin
    assert not twins([control, arm], ["one", "another"])
    assert not twins([control, arm, arm], ["one"] * 3)  # given twice, to see the noise


@pytest.mark.parametrize(
    ("words", "script", "reuses"),
    [
        ("launch.processes=2", (), True),
        # A warm cache can hang several CPU ranks.
        ("launch.processes=2 launch.mode=per_gpu", ("job.py",), False),
        ("launch.processes=2", ("job.py",), True),
        ("xla=pgle", (), False),
        ("launch.compile_cache=false", (), False),
    ],
)
def test_programs_are_reused_only_where_that_is_safe(entrant, words, script, reuses):
    known = entrant(words)
    assert enter(known.site, known.arm, script).reuses == reuses


@pytest.mark.parametrize("change", ["lib/model.py", "conf.yaml", "sizes.txt", "a variable"])
def test_trials_are_not_resumed_after_a_change(entrant, tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    known = replace(entrant(), job=replace(entrant().job, script=("job.py", "--sizes=sizes.txt")))
    first = folders.open_folder(known.site, "bench", [known])
    (tmp_path / "train.log").write_text("no code")
    unlocked = shutil.copytree(first, tmp_path / "outputs/bench-1")
    assert folders.open_folder(known.site, "bench", [known]) == unlocked
    unlocked = shutil.copytree(first, tmp_path / "outputs/bench-0")
    if change == "a variable":
        known = replace(known, site=replace(known.site, environ={**known.site.environ, "B": "2"}))
    else:
        (tmp_path / change).write_text("changed")
    assert folders.open_folder(known.site, "bench", [known]) not in (first, unlocked)


def test_a_plan_with_uncounted_kernels_is_never_ranked_as_fast():
    counted = {"fits": True, "step_seconds": 2.0, "tokens_per_step": None, "uncounted": []}
    bound = counted | {"step_seconds": None, "step_seconds_range": [1.0, None], "uncounted": ["a"]}
    assert tuning.estimated_costs([counted, bound, {"fits": False}]) == [2.0, math.inf, math.inf]
    assert tuning.estimated_costs([bound, bound]) == [1.0, 1.0]
