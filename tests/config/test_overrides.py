import contextlib
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.config.overrides import command_line, grid, parse
from jaxrig.errors import UsageError
from support import config_of


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("xla=none,pipelined", ["none", "pipelined"]),
        ("xla=none,[pipelined,cublas]", ["none", "[pipelined,cublas]"]),
        ("xla=choice(none, o1)", ["none", "o1"]),
        ("++env.NCCL_PROTO=SIMPLE,LL", ["SIMPLE,LL"]),
        ("++env.NCCL_PROTO=choice('SIMPLE,LL',SIMPLE)", ["SIMPLE,LL", "SIMPLE"]),
        ("++xla.flags.xla_disable_hlo_passes=a,b", ["a,b"]),
        ("data.path=a,b.txt", ["a,b.txt"]),
    ],
)
def test_what_a_comma_means(word, values):
    assert [combination[0].text for combination in grid(parse([word]))] == values


@pytest.mark.parametrize(
    "text", ["^docker0,lo", "1e9", "on", "${oc.env:HOME}", "a=b c", "é", "007"]
)
def test_values_of_variables_and_paths_stay_as_typed(text):
    config = config_of(f"++env.NAME={text}", f"run_dir={text}")
    assert config.env["NAME"] == config.run_dir == text


@given(st.text())
def test_any_word_parses_or_is_refused(word):
    with contextlib.suppress(UsageError):
        overrides = parse([word])
        assert shlex.split(command_line(overrides)) == [word]
        assert grid(overrides)


@given(st.lists(st.text("ab,[] =", min_size=1), min_size=1, max_size=4))
def test_quoted_choices_come_back_whole(values):
    word = "++env.X=choice({})".format(",".join(f"'{value}'" for value in values))
    assert [combination[0].text for combination in grid(parse([word]))] == values
