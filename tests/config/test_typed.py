import pickle
import subprocess
import sys
from operator import attrgetter

import pytest

from jaxrig.config import typed
from jaxrig.config.compose import compose
from jaxrig.config.schema import Config
from jaxrig.util.errors import UsageError


@pytest.fixture(scope="module")
def default():
    return compose((), "cpu", None)


def changed(config, key, value):
    plain = config.settings()
    section, name = key.split(".")
    plain[section][name] = value
    return typed.build(Config, plain)


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("train.steps", 1e3, 1000),
        ("train.clip_norm", 1, 1.0),
        ("data.synthetic", "yes", True),
        ("data.synthetic", "On", True),
        ("data.synthetic", 0, False),
        ("target.gpu", 4090, "4090"),
        ("data.date", 20260131, "20260131"),
        ("data.path", "not-utf8-\udcff", "not-utf8-\udcff"),
        ("model.keep", "qkv", ("qkv",)),
        ("rewrite.exclude", [1, "a"], ("1", "a")),
        ("xla.flags", None, {}),
    ],
)
def test_a_value_with_one_meaning_is_taken(default, key, value, meant):
    taken = attrgetter(key)(changed(default, key, value))
    assert (taken, type(taken)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("train.steps", True, "whole number"),
        ("train.steps", 1.5, "whole number"),
        ("train.steps", float("inf"), "whole number"),
        ("train.steps", 1e30, "smaller"),
        ("train.steps", None, "whole number"),
        ("train.clip_norm", True, "give a number"),
        ("train.clip_norm", "010", "give a number"),
        ("train.clip_norm", float("nan"), "finite"),
        ("train.epochs", float("inf"), "finite"),
        ("train.epochs", 0, "above 0"),
        ("bench.trials", 0, "2 or more"),
        ("bench.confidence", 95, "below 1"),
        ("data.held_out", 10, "0.5 or less"),
        ("launch.nodes", 5000, "4,096 or less"),
        ("data.synthetic", 2, "true or false"),
        ("data.synthetic", None, "true or false"),
        ("target.gpu", True, "give text"),
        ("data.date", "today", "2026-01-31"),
        ("tune.name", "a/b", "a letter"),
        ("model.keep", 3, "model.keep=[a,b]"),
        ("model.keep", ["qkv", "{mpl}"], "use one of qkv"),
        ("xla.flags", "a", "name: value"),
        ("model.rope_scaling", {"factor": 8}, "give it a value"),
    ],
)
def test_any_other_is_refused_by_its_key(default, key, value, remedy):
    with pytest.raises(UsageError) as refusal:
        changed(default, key, value)
    assert key in refusal.value.cause
    assert remedy in refusal.value.remedy


@pytest.mark.processes
def test_a_rank_reads_its_config_without_pydantic(default):
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(default))
    assert b"jaxrig.config.schema" in modules
    assert b"pydantic" not in modules
