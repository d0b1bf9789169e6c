import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.flags.parse import parse, render
from jaxrig.util.errors import UsageError

BOTH = {"xla_a": "1", "xla_b": "x"}


@pytest.mark.parametrize(
    "text",
    [
        "--xla_a=1 --xla_b=x",
        "\n\t--xla_a=0\r\n--xla_b=x --xla_a=1\u00a0",
        "'--xla_a=1 --xla_b=x'",
        '"--xla_a=1" "--xla_b=x"',
        "\u201c--xla_a=1 --xla_b=x\u201d",
        'export XLA_FLAGS="--xla_a=1 \\\n  --xla_b=x"',
        "\u2014xla_a=1 -xla_b=x",
        "xla_a=1 --xla-b=x",
        "--xla_a=1--xla_b=x",
        "--xla_a=1, --xla_b='x'",
        "--xla_a=1,--xla_b=x",
        "--xla_a 1 --xla_b = x",
        "--xla_a=1 threads=4 --xla_b=x",
        "$XLA_FLAGS --xla_a=1 --xla_b=x",
        "# tuned\n--xla_a=1 # was --xla_c=2\n--xla_b=x",
    ],
)
def test_flags_as_people_paste_them(text):
    assert parse(text, "test").flags == BOTH


def test_a_file_of_flags(tmp_path):
    (tmp_path / "flags").write_text("\ufeff--xla_a=1\r\n--xla_b=x\r\n")
    assert parse(str(tmp_path / "flags"), "test").flags == BOTH


def test_empty_and_absent_values_differ():
    assert parse("--xla_a= --xla_b --xla_c=''", "test").flags == {
        "xla_a": "",
        "xla_b": None,
        "xla_c": "",
    }


@pytest.mark.parametrize("text", ["--xla_a='open", "/no/such/flags.txt", "--xla_a=1 '--xla_b=2"])
def test_what_cannot_be_read_is_refused(text):
    with pytest.raises(UsageError, match="set by: test"):
        parse(text, "test")


names = st.from_regex(r"xla_[a-z_]{1,8}", fullmatch=True)


@given(st.dictionaries(names, st.text("ab01 '\"\\,;=-/$#_xl", max_size=12), max_size=4))
def test_rendered_flags_parse_back(flags):
    assert parse(render(flags), "test").flags == flags


@given(
    st.lists(
        st.sampled_from(["--", "xla_a", "=", " ", "'", '"', ",", "\\", "\n", "\u2013", "1", "#"])
    )
)
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(UsageError):
        assert all(name.isidentifier() for name in parse("".join(pieces), "test").flags)
