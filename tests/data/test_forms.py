"""Which fields of which file make a conversation."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrig.config.schema import COLUMNS
from jaxrig.data import cells, corpus, fields, files, forms, records
from jaxrig.llama import suiting
from jaxrig.migrations import Step
from jaxrig.util.errors import UsageError
from support import chats


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


USER, ANSWER = user("who?"), answer("the cat")
PLAIN = {"messages": [USER, ANSWER]}
PAIRS = [{"prompt": "who?", "completion": "the cat"}, {"prompt": "why?", "completion": "it's so"}]
LISTS = [{"messages": [user(p["prompt"]), answer(p["completion"])]} for p in PAIRS]
OTHER = [{"prompt": "held", "completion": "back"}]


def table(rows, cell=str, **dialect):
    file = io.StringIO()
    body = [[x if isinstance(x, str) else cell(x) for x in row.values()] for row in rows]
    csv.writer(file, **dialect).writerows([rows[0], *body])
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pa.parquet.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def by_columns(rows, column):
    return {name: column(row[name] for row in rows) for name in rows[0]}


def indexed(values):
    return {f"row {number}": value for number, value in enumerate(values)}


@pytest.fixture
def read(tmp_path, configure):
    """The conversations of a file, or of the folder around it."""

    def read(content, name="a.jsonl", key="data.path", **settings):
        if not isinstance(content, str | bytes):
            content = json.dumps(content) + "\n"
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path = tmp_path / name.partition("/")[0]
        data = replace(configure(None, **settings).data, **{key.removeprefix("data."): str(path)})
        assert files.are_conversations(data, key)
        kinds = files.of_key(data, key).kinds.items()
        return [forms.chat_of(row, data) for each in kinds for _, row in forms.read(*each, data)]

    return read


def said(chat):
    return [message["content"] for message in chat.messages]


@pytest.mark.parametrize(
    ("record", "joint"),
    [
        ({"conversations": [{"from": "human", "value": "who?"}, ANSWER]}, None),
        ({"prompt": [USER], "completion": [ANSWER]}, None),
        ({"prompt": "who?", "completion": [USER, ANSWER]}, None),
        ({"messages": [user([{"type": "text", "text": "who?"}]), ANSWER]}, None),
        ({"messages": json.dumps([USER | {"role": "User"}, ANSWER | {"tool_calls": None}])}, None),
        ({"messages": {"role": ["user", "assistant"], "content": ["who?", "the cat"]}}, None),
        ({"text": [USER, ANSWER]}, None),
        ([[USER, ANSWER]], None),
        (PAIRS[0], ""),
        (PAIRS[0] | {"conversation": 7, "messages": None}, ""),
        ({"Instruction": "who?", "Input": "", "Output": "the cat"}, "\n"),
        ({"prompt": None, "completion": None, "instruction": "who?", "output": "the cat"}, "\n"),
        ({"instruction": "who?", "context": "", "response": "the cat"}, "\n"),
        ({"question": "who?", "answer": "the cat"}, "\n"),
        ({"question": "who?", "answer": ["the cat"], "text": "Q: who? A: the cat"}, "\n"),
        ({"prompt": "who?", "response": "the cat"}, "\n"),
        ({"input": "who?", "output": "the cat"}, "\n"),
        ({"problem": "who?", "solution": "the cat"}, "\n"),
    ],
)
def test_every_form_is_the_same_conversation(read, record, joint):
    (chat,) = read(record)
    assert (chat.messages, chat.answers, chat.joint) == ([USER, ANSWER], [1], joint)


@pytest.mark.parametrize(
    ("record", "texts", "answers"),
    [
        (
            {
                "instruction": "add",
                "input": "1",
                "output": 3,
                "system": "hi",
                "history": [["a", "b"]],
            },
            ["hi", "a", "b", "add\n\n1", "3"],
            [2, 4],
        ),
        (
            {"prompt": [USER, ANSWER, USER], "completion": "x"},
            ["who?", "the cat", "who?", "x"],
            [3],
        ),
        ({"instruction": "q", "context": "c", "output": "a"}, ["q\n\nc", "a"], [1]),
        ({"question": "q", "context": ["c", "d"], "answer": 0}, ["q\n\nc\n\nd", "0"], [1]),
        ({"prompt": "add 1", "input": "1", "completion": "a"}, ["add 1\n\n1", "a"], [1]),
        ({"prompt": "q" * 30, "input": "q" * 20, "completion": "a"}, ["q" * 30, "a"], [1]),
        ({"System Prompt": "s", "question": "q", "response": "a"}, ["s", "q", "a"], [2]),
        (PLAIN | {"system_prompt": "s"}, ["s", "who?", "the cat"], [2]),
        ({"prompt": "q", "completion": '[{"role": "cook"}]'}, ["q", '[{"role": "cook"}]'], [1]),
        *(
            (PAIRS[0] | mark, ["who?", "the cat"], [])
            for mark in ({"label": False}, {"label": 0}, {"weight": "0"}, {"Train": "FALSE"})
        ),
        (
            {"input": "q", "output": '[{"from": "a", "value": 1}]'},
            ["q", '[{"from": "a", "value": 1}]'],
            [1],
        ),
        ({"prompt": "who?", "completion": str(ANSWER)}, ["who?", "the cat"], [1]),
        ({"question": None, "answer": "a"}, ["", "a"], []),
        ({"prompt": "", "completion": "a"}, ["", "a"], [1]),
        (PLAIN | {"label": False}, ["who?", "the cat"], []),
        (PAIRS[0] | {"label": "pets", "weight": 1.0}, ["who?", "the cat"], [1]),
    ],
)
def test_all_that_a_record_says_is_read(read, record, texts, answers):
    (chat,) = read(record)
    assert (said(chat), chat.answers) == (texts, answers)


def test_openais_older_functions_are_tools(read):
    tools = [{"type": "function", "function": {"name": "find"}}]
    for more in ({"functions": [{"name": "find"}]}, {"tools": json.dumps(tools)}):
        assert read(PLAIN | more)[0].variables == {"tools": tools}


AS_LISTS = [{"prompt": each["messages"][:1], "completion": each["messages"][1:]} for each in LISTS]
FILES = {
    "array.json": json.dumps(LISTS, indent=1).encode("utf-16"),
    "folder/wrapped.json": {"version": 1, "data": LISTS},
    "folder/misnamed.txt": "\n".join(map(json.dumps, PAIRS)),
    "columns.json": by_columns(PAIRS, list),
    "lists_in_columns.json": by_columns(LISTS, list),
    "folder/splits.json": {"test": OTHER, "train": PAIRS},
    "splits_of_columns.json": {"dev": by_columns(OTHER, list), "train": by_columns(PAIRS, list)},
    "pandas.json": by_columns(PAIRS, indexed),
    "pandas_lists.json": by_columns(LISTS, indexed),
    "pandas_index.json": indexed(LISTS),
    "pandas_split.json": {"columns": list(PAIRS[0]), "data": [list(p.values()) for p in PAIRS]},
    "pandas.csv": table([{"": number} | each for number, each in enumerate(LISTS)]),
    "numpy.csv": table(LISTS, lambda messages: str(np.array(messages))),
    "json_cells.csv": table(LISTS, json.dumps, delimiter=";"),
    "json_sides.csv": table(AS_LISTS, json.dumps),
    "python_sides.csv": table(AS_LISTS),
    "excel.csv": "\ufeffMy export\r\n\r\n" + table(PAIRS, delimiter="\t"),
    "table.parquet": parquet(LISTS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_conversations(read, name):
    assert [{"messages": chat.messages} for chat in read(FILES[name], name)] == LISTS


def test_tools_come_through_a_table_unchanged(read, tmp_path):
    rows = [{"tools": None} | record for record in chats.MAKER["chats_of"](chats.FILE)]
    expected = [chat[:3] for chat in read(rows)]
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/about.json").write_text('{"rows": 5}')
    texts = [row | {"tools": row["tools"] or []} for row in rows]
    for name, content in {"folder/a.parquet": parquet(rows), "a.csv": table(texts)}.items():
        assert [chat[:3] for chat in read(content, name)] == expected


def test_a_text_beside_a_conversation_is_read_only_if_it_is_named(read, configure, tmp_path):
    (chat,) = read(PLAIN | {"text": "the cat sat"})
    assert (chat.messages, chat.unused) == ([USER, ANSWER], ("text",))
    assert not files.are_conversations(configure(tmp_path, field="text").data, "data.path")
    (tmp_path / "a.jsonl").write_text('{"text": "a document", "conversation": 7}')
    assert not files.are_conversations(configure(tmp_path).data, "data.path")
    with pytest.raises(UsageError, match="holds none"):
        corpus.prepare(configure(tmp_path, loss="answers"))


@pytest.mark.parametrize("write", [json.dumps, table, parquet])
def test_fields_under_other_names_and_those_that_are_left(read, write):
    name = {json.dumps: "a.json", table: "a.csv", parquet: "a.parquet"}[write]
    (chat,) = read(write([{"id": 1, "chosen": [USER, ANSWER]}]), name, field="chosen")
    assert (chat.messages, chat.unused) == ([USER, ANSWER], ("id",))
    record = {"Title": "t", "body": "b", "input": "i", "by": {"a": "x"}, "ok": 0, "context": "c"}
    columns = {"prompt": ["body", "title"], "completion": ["by.a"], "system": ["context"]}
    (chat,) = read(write([record]), name, columns=columns | {"weight": ["ok"]})
    assert (said(chat), chat.answers, chat.unused) == (["c", "b\n\nt", "x"], [], ("input",))
    with pytest.raises(UsageError, match=r"(?s)no field 'titel'.*closest: Title"):
        read(write([record]), name, columns=columns | {"prompt": ["body", "titel"]})


def test_a_role_can_be_switched_off_and_the_other_side_keeps_its_usual_name(read):
    record = {"q": "q", "answer": "a", "weight": 72, "system": "linux", "why": "so"}
    columns = {"prompt": ["q"], "weight": [], "system": [], "reasoning": ["why"]}
    (chat,) = read(record, columns=columns)
    assert (said(chat), chat.messages[1]["reasoning_content"]) == (["q", "a"], "so")
    assert chat.unused == ("weight", "system")
    assert said(read(PLAIN | OTHER[0], columns={"messages": []})[0]) == ["held", "back"]


def test_an_unused_column_is_not_loaded_and_an_unused_split_is_listed(read, monkeypatch):
    loaded, table_rows = [], records.table_rows
    monkeypatch.setattr(
        records, "table_rows", lambda *given: (loaded.extend(x) or x for x in table_rows(*given))
    )
    assert read(parquet([PLAIN | {"image": b"\xff"}]), "a.parquet")[0].unused == ("image",)
    assert set(loaded) == {"messages"}
    chat, _ = read({"system": "s", "test": OTHER, "train": PAIRS}, "a.json")
    assert (said(chat)[0], chat.unused) == ("s", ("test",))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {"test": OTHER}, "'test', and no one split 'train'"),
        ("a.json", {"math": PAIRS, "code": OTHER}, "'math', 'code'"),
        ("a.json", {"prompt": ["a", "b"], "completion": ["c"]}, "a list of 2 texts"),
        ("a.json", {"question": "q", "answer": "a", "solution": "s"}, "columns.completion=answer"),
        ("a.json", {"question": "q", "choices": ["a"], "answer": 0}, r"=\[question,choices\]"),
        ("a.json", {"text": "a page", "question": "who?", "answer": "a"}, "data.field=text"),
        ("a.json", {"text": "a page", "messages": None}, "data.field=text"),
        ("a.json", {"input": "q", "output": "no", "label": 0}, "a mark or a class.*weight=label"),
        ("a.json", PAIRS[0] | {"label": 2}, "a mark or a class"),
        ("a.json", PAIRS[0] | {"weight": 0.5}, "'weight' is '0.5'.*weight=null"),
        ("a.json", PAIRS[0] | {"Prompt": "x"}, "several fields could be 'prompt'"),
        ("a.json", AS_LISTS[0] | {"context": "c"}, "some are messages and some are text"),
        (
            "a.json",
            {"system": "a", "messages": [USER | {"role": "system"}]},
            "two system prompts",
        ),
        ("a.csv", "prompt,completion,prompt\na,b,c\n", "'prompt' twice"),
        ("a.csv", "prompt,completion\na,b\nc\n", "line 3 has 1 cells"),
        ("a.csv", table([{"prompt": str([USER])[:-3], "completion": "a"}]), "cut it short"),
        ("a.csv", table([{"messages": "[" + "0," * 2**18 + "'']"}]), "which is the limit"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_could_be_misread_is_refused(read, name, content, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        read(content, name)


def test_a_fault_in_the_first_record_does_not_make_it_a_document(configure, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"test": [PLAIN | {"text": "some words"}]}))
    with pytest.raises(UsageError, match="no one split 'train'"):
        corpus.prepare(suiting.suited(configure(tmp_path / "a.json"), 1, None))


def test_validation_takes_its_one_split_and_never_the_training_one_of_several(read):
    assert said(read({"test": OTHER}, key="data.validation")[0]) == ["held", "back"]
    with pytest.raises(UsageError, match="takes one split"):
        read({"train": PAIRS, "test": OTHER}, key="data.validation")


def test_a_resume_keeps_its_columns_and_the_text_that_it_began_on(configure, tmp_path, monkeypatch):
    def resumed(config, given=(), **then):
        then = {"data.split": None, "data.path": config.data.path, "data.synthetic": False} | then
        step = Step(**dict.fromkeys(Step.__dataclass_fields__))
        step = replace(step, settings=then, working_folder=str(tmp_path), data_identity=identity)
        monkeypatch.setattr(suiting.checkpoint_folder, "newest", lambda _: step)
        return suiting.suited(replace(config, given=given), 1, None).data

    (tmp_path / "a.jsonl").write_text(json.dumps(PLAIN | {"text": "some words"}))
    config = configure(tmp_path / "a.jsonl")
    identity = corpus.identity(config)
    assert (resumed(config).conversations, resumed(config).field) == (False, "text")
    then = {"data.columns": {"prompt": ["q"]}, "data.conversations": True}
    assert resumed(config, **then).columns == {"prompt": ["q"]}
    own = configure(tmp_path / "a.jsonl", columns={"prompt": ["p"]})
    assert resumed(own, ("data.columns.prompt",), **then).columns == {"prompt": ["p"]}


OTHERS = ("output", "label", "functions", "text", "data", "columns", "role", "content", "train")
NAMES = st.sampled_from([*fields.key_fields({}), *COLUMNS, *OTHERS, "chat_template_kwargs"])
JSON = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(["user", "gpt", "[]", "{}", "", "[{'a'"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=150)
@given(JSON, st.sampled_from([{}, {"prompt": ["data.text", "input"]}, {"completion": ["data"]}]))
def test_any_file_is_read_or_refused(tmp_path_factory, configure, content, columns):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(content))
    data = configure(path, columns=columns).data
    try:
        files.are_conversations(data, "data.path")
        found = [forms.chat_of(record, data) for _, record in forms.read(path, "JSON", data)]
    except UsageError as error:
        assert error.remedy
    else:
        assert all(chat.messages[n]["role"] == "assistant" for chat in found for n in chat.answers)


@given(st.lists(st.lists(st.sampled_from([*"'\"\\\n é", "} {", "nan", "array("])).map("".join)))
def test_any_text_comes_back_from_what_pandas_writes(texts):
    plain = [user(text) | {"tool_calls": [{"id": text}, {"id": None}]} for text in texts]
    arrays = np.array([each | {"tool_calls": np.array(each["tool_calls"])} for each in plain])
    assert cells.parsed(str(plain), "it") == cells.parsed(str(arrays), "it") == plain


def test_a_cell_has_the_limit_of_a_record():
    with pytest.raises(UsageError, match="objects and lists, which is the limit"):
        cells.parsed("[" + "[]," * records.MOST_PARTS + "[]]", "it")
