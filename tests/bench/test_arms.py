import functools
from dataclasses import replace

import pytest

from jaxrig.config import arms
from jaxrig.config.overrides import Filed, parse
from support import config_of, job_on


@functools.cache
def facts(generation, devices=8, script=False):
    return job_on(config_of(generation=generation, devices=devices), devices, script=script).facts


def chosen(words="", generation="hopper", devices=8, script=False, **environ):
    return arms.for_bench(parse(words.split()), environ, facts(generation, devices, script))


def spelt(arm):
    return " ".join(sorted(map(str, arm.overrides)))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("xla=o1 model=tiny", ["model=tiny xla=none", "model=tiny xla=o1"]),
        ("xla=o1 precision=fp32", ["precision=fp32 xla=none", "precision=fp32 xla=o1"]),
        ("xla=o1,none", ["xla=none", "xla=o1"]),
        ("xla=o1,pgle", ["xla=none", "xla=o1", "xla=pgle"]),
        ("++xla.flags.a=1", ["xla=none", "++xla.flags.a=1 xla=none"]),
        ("nccl=no_p2p", ["xla=none", "nccl=no_p2p xla=none"]),
        (
            "xla=none,o1 precision=bf16,fp32",
            [f"precision={p} xla={x}" for x in ("none", "o1") for p in ("bf16", "fp32")],
        ),
    ],
)
def test_asked_arms_come_after_the_control(words, expected):
    assert [spelt(arm) for arm in chosen(words)[0]] == expected


def test_standard_arms_are_those_that_can_matter():
    def names(**case):
        return {arm.name for arm in chosen(**case)[0]}

    everywhere = {"xla=none", "xla=toolbox", "xla=maxtext", "xla=cublas", "precision=fp32"}
    communication = {"xla=pipelined", "nccl=none", "launch.mode=per_node"}
    assert names() >= everywhere | communication
    assert names(devices=1) & (everywhere | communication) == everywhere
    assert names(generation="cpu") == {"xla=none", "precision=bf16", "launch.mode=per_node"}
    assert "precision=fp32" not in names(script=True)
    assert "nothing to communicate" in chosen(devices=1)[1]["xla=pipelined"]
    assert "no bf16" in chosen(generation="volta")[1]["precision=bf16"]


def test_a_config_file_sets_the_stage_for_the_standard_arms():
    filed = [replace(each, filed=Filed("job.yaml")) for each in parse(["xla=o1", "nccl=no_p2p"])]
    found, _ = arms.for_bench(tuple(filed), {}, facts("hopper"))
    assert spelt(found[0]) == "nccl=no_p2p xla=none"
    assert {"xla=toolbox", "nccl=none"} <= {arm.name for arm in found}


def test_the_users_flags_are_an_arm_of_their_own_unless_baked():
    environ = {"XLA_FLAGS": "--xla_a=1"}
    found = chosen("xla=o1", **environ)[0]
    assert [(arm.name, arm.environ(environ)) for arm in found] == [
        ("xla=none", {}),
        ("xla=o1", {}),
        ("XLA_FLAGS", environ),
    ]
    assert len(chosen("xla=o1", JAXRIG_BAKED_XLA_FLAGS="--xla_a=1", **environ)[0]) == 2


@pytest.mark.parametrize(
    ("generation", "large", "reason"),
    [
        ("ada", True, None),
        ("blackwell", True, None),
        ("hopper", False, "the matmuls are too small for FP8 to pay"),
        ("ampere", True, "this GPU has no FP8"),
    ],
)
def test_fp8_is_an_arm_where_it_can_pay(generation, large, reason):
    known = facts(generation) | {"large_matmuls": large}
    found, left_out = arms.for_bench((), {}, known)
    assert ("precision=fp8" in [arm.name for arm in found]) == (reason is None)
    assert left_out.get("precision=fp8") == reason


def test_fp8_is_no_arm_on_cpu_or_for_a_script_and_tune_never_tries_it_unasked():
    large = {"large_matmuls": True}
    everything = {"tune_remat": True, "tune_layout": True}
    for found, _ in (
        arms.for_bench((), {}, facts("cpu") | large),
        arms.for_bench((), {}, facts("hopper", script=True) | large),
        arms.for_tune((), facts("hopper") | large | everything),
    ):
        assert len(found) > 2
        assert not [arm for arm in found if "fp8" in spelt(arm)]
