"""From files of conversations to packed rows."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.data import corpus
from jaxrig.data.batch import pack
from jaxrig.data.conversations import Chats
from jaxrig.llama.suiting import suited
from jaxrig.util.errors import UsageError
from support import chats
from support.tokenizer import write_tokenizer

USER, ANSWER = {"role": "user", "content": "who?"}, {"role": "assistant", "content": "the cat"}
PLAIN = {"messages": [USER, ANSWER]}
DAYS = ("2026-01-05", "2026-01-06", "2026-01-05")


@pytest.fixture
def setup(tmp_path, configure):
    def setup(records, family="qwen3", seq_len=256, **data):
        path, folder = records, tmp_path / family
        if isinstance(records, list):
            path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        if not folder.exists():
            chats.write_model(folder, family)
        train = {"seq_len": seq_len, **data.pop("train", {})}
        config = replace(configure(path, train, tokenizer=folder, **data), given=("train.seq_len",))
        return suited(config, devices=1, context=None)

    return setup


def read(config):
    assert config.data.conversations
    stream = Chats(config)
    pairs = map(stream.conversation, range(len(stream.lengths)))
    return [(ids.tolist(), "".join(map(str, counted))) for ids, counted in pairs]


@pytest.mark.parametrize("family", chats.FAMILIES)
def test_tokens_and_answers_are_those_of_transformers_with_tags_and_without(setup, family):
    expected = [(each["ids"], each["counted"]) for each in chats.EXPECTED[family]]
    assert read(setup(chats.FILE, family)) == expected
    tagged = chats.FOLDER / f"{family}.jinja"
    assert read(setup(chats.FILE, family, chat_template=tagged)) == expected
    everything = read(setup(chats.FILE, family, loss="all"))
    assert everything == [(ids, "1" * len(ids)) for ids, _ in expected]


@pytest.mark.parametrize("place", ["text", "list", "chat_template.json", "for tools"])
def test_a_template_is_found_wherever_transformers_keeps_it(setup, tmp_path, place):
    record = PLAIN | {"tools": [{"name": "find"}]}
    expected, text, folder = read(setup([record])), chats.template("qwen3"), tmp_path / "qwen3"
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(UsageError, match=r"(?s)has no chat template.*data\.chat_template"):
        read(setup([record]))
    listed = [{"name": "default", "template": "wrong"}, {"name": "tool_use", "template": text}]
    if place == "for tools":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(text)
        (folder / "chat_template.jinja").write_text("wrong")
    else:
        name = place if place.endswith(".json") else "tokenizer_config.json"
        (folder / name).write_text(
            json.dumps({"chat_template": listed if place == "list" else text})
        )
    assert read(setup([record])) == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [USER, ANSWER | {"role": "asistant"}]}, "unknown role 'asistant'"),
        ({"messages": [USER, {"role": "assistant", "text": "x"}]}, "has no content"),
        ({"messages": [USER | {"content": [{"type": "image"}]}, ANSWER]}, "is not text"),
        ({"messages": [USER, ANSWER] * 501}, "the limit is 1,000"),
        ({"messages": [ANSWER]}, "a user must speak"),
        ({"text": "a document"}, "no conversation"),
    ],
)
def test_what_is_wrong_is_refused_with_its_line(setup, record, cause):
    with pytest.raises(UsageError, match=f"jsonl, line 2: .*{cause}"):
        read(setup([PLAIN, record], "mistral"))


def test_the_report_shows_an_example_and_counts_what_is_left_out(setup, capsys):
    long = {"messages": [USER, ANSWER | {"content": "x" * 99}]}
    calls = [{"name": "f", "arguments": {"a": "x" * 2**22}}]
    huge = {"messages": [USER, ANSWER | {"tool_calls": calls}]}
    system = {
        "messages": [{"role": "system", "content": "be"}, USER, ANSWER, USER, ANSWER],
        "id": 1,
    }
    corpus.prepare(setup([PLAIN, {"messages": [USER]}, long, huge, system], "mistral", seq_len=96))
    said = capsys.readouterr().err
    for text in (
        "[INST] who? [/INST]« the cat</s>»",
        "% of them count in the loss",
        "with no answer, which are left out: 1",
        "longer than a row, which are left out: 1",
        "characters, which are left out: 1",
        "would cut in the whole conversation: 1",
        "fields that are not used: 'id'",
    ):
        assert text in said
    with pytest.raises(UsageError, match=r"(?s)no conversation to use.*longer than a row"):
        corpus.prepare(setup([long], seq_len=64))


@given(st.lists(st.integers(1, 50), max_size=60))
def test_each_item_is_in_one_row_and_no_two_rows_would_fit_in_one(lengths):
    order, starts = pack(np.array(lengths, np.uint32), 50)
    assert sorted(order) == list(range(len(lengths)))
    used = sorted(sum(lengths[n] for n in row) for row in np.split(order, starts[1:])[:-1])
    assert all(0 < each <= 50 for each in used)
    assert len(used) < 2 or used[0] + used[1] > 50


def test_rows_are_nearly_full_on_mixed_lengths():
    lengths = np.random.default_rng(0).lognormal(5.8, 0.9, 3000).astype(int).clip(1, 4096)
    assert lengths.sum() / (4096 * (len(pack(lengths, 4096)[1]) - 1)) > 0.99


@pytest.mark.parametrize("split", ["content", "end"])
def test_an_epoch_has_each_conversation_once_and_none_that_is_held_out(setup, split):
    records = [{"prompt": "q" * n, "completion": "a" * (n + 1)} for n in range(1, 41)]
    config = setup(records, held_out=0.1, split=split)

    def questions(rows):
        batch = corpus.stacked([rows.sequence(n) for n in range(rows.windows)])
        letter = read(config)[0][0][6]
        own = [
            tokens[ids == n]
            for tokens, ids in zip(batch.tokens, batch.segments, strict=True)
            for n in set(ids) - {0}
        ]
        return sorted(np.count_nonzero(each == letter) for each in own)

    training = corpus.open_corpus(config)
    held_out = questions(corpus.validation_of(config, corpus.open_corpus(config), {}))
    assert sorted(questions(training) + held_out) == list(range(1, 41))
    assert (held_out == [37, 38, 39, 40]) == (split == "end")
    whole = corpus.open_corpus(setup(records, split=split))
    with pytest.raises(UsageError, match="already trained on"):
        corpus.validation_of(config, training, {whole.stream.digest(): whole.in_use})


def test_what_is_held_out_does_not_depend_on_its_place_or_on_what_is_appended(setup):
    records = [{"prompt": f"q{n}", "completion": "a"} for n in range(400)]

    def held_out(records):
        return [records[n] for n in corpus.open_corpus(setup(records, held_out=0.1)).rest]

    first = held_out(records[:300])
    assert 15 < len(first) < 45
    assert held_out(records[:300][::-1]) == first[::-1]
    later = held_out(records)
    assert later[: len(first)] == first
    assert len(later) - len(first) < 25
    assert held_out(records[:300] * 2) == first * 2


def test_a_template_prints_the_date_of_its_run(setup, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%d %b') }}" + chats.template("qwen3"))
    dated = [read(setup([PLAIN], chat_template=tmp_path / "t.jinja", date=day)) for day in DAYS]
    assert dated[0] == dated[2] != dated[1]


def test_isolated_documents_start_anew_after_each_end(tmp_path, configure):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": "cde"}\n')
    folder = write_tokenizer(tmp_path / "tokenizer")
    config = configure(tmp_path / "a.jsonl", {"seq_len": 6}, tokenizer=folder, isolate=True)
    row = corpus.open_corpus(config).sequence(0)
    assert row.segments.tolist() == [1, 1, 1, 2, 2, 2]
    assert row.positions.tolist() == [0, 1, 2, 0, 1, 2]
    assert row.weights.tolist() == [1, 1, 0, 1, 1, 1]
    (tmp_path / "a.txt").write_text("no end is marked here")
    with pytest.raises(UsageError, match=r"data\.isolate needs"):
        corpus.open_corpus(configure(tmp_path / "a.txt", isolate=True))
