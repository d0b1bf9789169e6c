import contextlib
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.config.compose import compose
from jaxrig.config.experiment import of_values
from jaxrig.config.overrides import command_line, grid, merged, parse
from jaxrig.util.errors import UsageError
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
        ("train.seed=range(1,6,2)", ["1", "3", "5"]),
        ("data.path=a,b.txt", ["a,b.txt"]),
    ],
)
def test_what_a_comma_means(word, values):
    assert [combination[0].text for combination in grid(parse([word]))] == values


def test_values_of_variables_and_paths_stay_as_typed():
    texts = ["^docker0,lo", "1e9", "on", "${oc.env:HOME}", "a=b c", "é", "007"]
    config = config_of(*(f"++env.V{i}={text}" for i, text in enumerate(texts)), "run_dir=${a},1e9")
    assert (list(config.env.values()), config.run_dir) == (texts, "${a},1e9")


@pytest.mark.parametrize(
    "words",
    [
        [f"+workload.k{i}=1,2,3,4,5,6,7,8,9" for i in range(9)],
        ["train.seed=range(1000000000000)"],
        ["++env.A=choice(" + "a," * 1000 + "a)"],
        ["+workload.a=" + "[" * 5000],
    ],
)
def test_past_a_limit_nothing_is_built(words):
    with pytest.raises(UsageError, match="limit"):
        grid(parse(words))


def test_model_pretrained_chooses_its_option():
    config = compose(parse(["model.pretrained=org/name"]), "cpu", None)
    assert (config.model.name, config.model.pretrained) == ("pretrained", "org/name")
    with pytest.raises(UsageError, match="both name a model"):
        compose(parse(["model.pretrained=org/name", "model=tiny"]), "cpu", None)
    with pytest.raises(UsageError, match="which model"):
        compose(parse(["model=pretrained"]), "cpu", None)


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


@pytest.mark.parametrize(
    "words",
    [
        ["data.columns.prompt=[title,long body]", "+data.columns.completion=007"],
        ["data.columns={prompt:[title,'long body'],completion:007}"],
        ["data.columns=prompt:[title,long body]", "data.columns=completion:007"],  # from a shell
    ],
)
def test_columns_need_no_plus_and_their_names_stay_as_typed(words):
    columns = compose(parse([*words, "data.columns.system=null"]), "cpu", None).data.columns
    assert columns == {"prompt": ["title", "long body"], "completion": ["007"], "system": []}


def test_columns_come_from_yaml_and_give_way_to_the_command_line():
    filed = of_values({"data": {"columns": {"prompt": ["a", 1], "completion": "b"}}}, "e.yaml")
    config = compose(merged(filed, parse(["data.columns.completion=c"])), "cpu", None)
    assert config.data.columns == {"prompt": ["a", "1"], "completion": ["c"]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.columns.promt=a", "no config key data.columns.promt.*closest: prompt"),
        ("data.columns=prompt:[a", "which field is what"),
        ("data.columns.prompt=a data.field=b", "both name what to read"),
    ],
)
def test_columns_that_say_nothing_clear_are_refused(words, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        compose(parse(words.split()), "cpu", None)
