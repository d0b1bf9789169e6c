"""Inputs as people have them, and what must never be trained on as if it were text."""

import gzip
import json
import os
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxrig.data import corpus, documents, records, stream
from jaxrig.util.errors import UsageError, say
from support import wait_for
from support.tokenizer import write_tokenizer

IDS = np.random.default_rng(0).integers(2, 500, 600).astype("uint16")
TEXTS = ["the cat sat", "on the mat"]
LLAMA = {"special": ("<unk>", "<s>", "</s>"), "style": "llama"}
CHAT = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.mark.parametrize(
    ("kind", "frame"),
    [
        (LLAMA, "<s>{}"),
        (LLAMA, "{}</s>"),
        (LLAMA, " <s><s>{}</s> </s>\n"),
        ({}, "<|endoftext|>{}<|endoftext|>\n"),
    ],
)
def test_a_start_or_an_end_that_is_spelled_out_comes_once(tmp_path, tokens_of, kind, frame):
    folder = write_tokenizer(tmp_path / "tokenizer", **kind)
    plain = tokens_of(jsonl(tmp_path / "plain.jsonl", TEXTS), tokenizer=folder)
    framed = [frame.format(text) for text in TEXTS]
    assert tokens_of(jsonl(tmp_path / "framed.jsonl", framed), tokenizer=folder) == plain
    for number, text in enumerate(framed):
        (tmp_path / f"{number}.txt").write_text(text)
    assert tokens_of(tmp_path / "*.txt", tokenizer=folder) == plain


def test_an_older_cache_entry_with_a_doubled_end_is_made_again(tmp_path, tokens_of, configure):
    path, folder = jsonl(tmp_path / "a.jsonl", TEXTS), write_tokenizer(tmp_path / "tokenizer")
    right = tokens_of(path, tokenizer=folder)
    cached = corpus.open_corpus(configure(path, tokenizer=folder)).stream.shards[0].path
    entry = json.loads(cached.with_suffix(".json").read_text())
    del entry["end_tokens"]
    np.array([*right, right[-1]], "uint16").tofile(cached)
    cached.with_suffix(".json").write_text(json.dumps(entry | {"tokens": len(right) + 1}))
    assert tokens_of(path, tokenizer=folder) == right


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (
            "tokenizer_config.json",
            {"added_tokens_decoder": {str(n): {"content": CHAT[n]} for n in (1, 2)}},
        ),
        ("tokenizer_config.json", {"extra_special_tokens": CHAT[1:]}),
        ("special_tokens_map.json", {"bos_token": CHAT[1], "pad_token": {"content": CHAT[2]}}),
        ("special_tokens_map.json", {"additional_special_tokens": CHAT[1:]}),
        ("added_tokens.json", {CHAT[1]: 1, CHAT[2]: 2}),
    ],
)
def test_tokens_that_only_another_file_declares_stay_whole(tmp_path, tokens_of, file, content):
    path = jsonl(tmp_path / "a.jsonl", [f"{CHAT[1]}{text}{CHAT[2]}" for text in TEXTS])
    whole = write_tokenizer(tmp_path / "whole", CHAT)
    listed = json.loads((whole / "tokenizer.json").read_text())["added_tokens"][:1]
    folder = write_tokenizer(tmp_path / "split", CHAT, added_tokens=listed)
    assert tokens_of(path, tokenizer=folder) != tokens_of(path, tokenizer=whole)
    (folder / file).write_text(json.dumps(content))
    assert tokens_of(path, tokenizer=folder) == tokens_of(path, tokenizer=whole)


def test_a_declared_token_gets_the_next_id_and_no_other(tmp_path, tokens_of):
    path, folder = jsonl(tmp_path / "a.jsonl", ["<new>"] * 3), write_tokenizer(tmp_path / "model")
    size = len(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    write_tokenizer(folder, settings={"added_tokens_decoder": {size: {"content": "<new>"}}})
    assert tokens_of(path, tokenizer=folder) == [size, 0] * 3
    write_tokenizer(folder, settings={"added_tokens_decoder": {7: {"content": "<new>"}}})
    with pytest.raises(UsageError, match=f"<new> has id {size} .* and 7"):
        tokens_of(path, tokenizer=folder)


def test_a_folder_of_save_to_disk_and_a_feather_file_are_read(tmp_path, tokens_of):
    def save(path, texts):
        table = pa.table({"id": range(len(texts)), "text": texts})
        path.parent.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
        return table

    name, folder = "data-00000-of-00001.arrow", tmp_path / "saved"
    for split, texts in (("test", ["held back"]), ("train", TEXTS)):
        table = save(folder / split / name, texts)
        (folder / split / "state.json").write_text(
            json.dumps({"_data_files": [{"filename": name}]})
        )
        (folder / split / "dataset_info.json").write_text('{"features": {"text": {}}}')
    save(folder / "train/cache-1f2e.arrow", ["what a map left"])
    (folder / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    pa.feather.write_feather(table, tmp_path / "a.feather")
    expected = tokens_of(jsonl(tmp_path / "a.jsonl", TEXTS))
    assert tokens_of(folder) == tokens_of(tmp_path / "a.feather") == expected


def test_a_npy_without_a_header_is_read_once_its_width_is_given(tmp_path, tokens_of):
    IDS.astype("uint32").tofile(tmp_path / "part-0.npy")
    assert tokens_of(tmp_path, dtype="uint32") == IDS.tolist()
    with pytest.raises(UsageError, match=r"(?s)no header.*data\.dtype"):
        tokens_of(tmp_path)


@pytest.mark.parametrize(
    "name", ["attention_mask", "labels", "position_ids", "train.loss-mask", "masks/0"]
)
def test_what_goes_with_the_ids_is_left_out(tmp_path, tokens_of, name):
    (tmp_path / "masks").mkdir()
    np.save(tmp_path / "input_ids.npy", IDS)
    np.save(tmp_path / f"{name}.npy", np.ones_like(IDS))
    assert tokens_of(tmp_path) == IDS.tolist()


@pytest.mark.parametrize(("name", "cause"), [("attention_mask", "padded"), ("m", "ones and zeros")])
def test_padded_ids_and_a_mask_by_another_name_are_refused(tmp_path, tokens_of, name, cause):
    np.save(tmp_path / "input_ids.npy", IDS)
    np.save(tmp_path / f"{name}.npy", (IDS > 9).astype("int64"))
    with pytest.raises(UsageError, match=cause):
        tokens_of(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(IDS)) + IDS.tobytes(),
        b"TOKENS01" + IDS.tobytes(),
        struct.pack("<3i", 278895051, 1, len(IDS)).ljust(1024, b"\0") + IDS.tobytes(),
        struct.pack("<q", len(IDS)) + IDS.tobytes(),
        struct.pack("<3I", 1, 12, 12 + IDS.nbytes) + IDS.tobytes(),
        struct.pack("<Q", 8) + b'{"a":{}}' + IDS.tobytes(),
        pickle.dumps(IDS),
    ],
    ids=range(7),
)
def test_another_tools_header_is_refused(tmp_path, tokens_of, content):
    (tmp_path / "a.bin").write_bytes(content)
    for dtype in ("auto", "uint16"):
        with pytest.raises(UsageError, match="opens with"):
            tokens_of(tmp_path / "a.bin", dtype=dtype)


@pytest.mark.parametrize("most_open", [0, 9])
def test_a_file_is_read_as_it_was_or_not_at_all(tmp_path, configure, monkeypatch, most_open):
    monkeypatch.setattr(stream, "MOST_OPEN", most_open)
    path, other = tmp_path / "a.bin", IDS[::-1].tobytes()

    def after(change):
        IDS.tofile(path)
        os.utime(path, (0, 0))
        opened = stream.Stream(configure(path))
        change()
        return opened.read(0, len(IDS)).tolist()

    assert after(lambda: path.write_bytes(IDS.tobytes() + other)) == IDS.tolist()
    for content in (other[:100], other, other * 2):
        with pytest.raises(UsageError, match="overwritten during the run"):
            after(lambda content=content: path.write_bytes(content))
    if most_open:
        assert after(path.unlink) == IDS.tolist()
    else:
        with pytest.raises(UsageError, match="became unreadable"):
            after(path.unlink)


def test_a_long_record_is_tokenized_in_parts_to_the_same_ids(tmp_path, tokens_of, monkeypatch):
    folder = write_tokenizer(tmp_path / "model", **LLAMA)
    texts = ["the cat", "the cat sat on the mat. " * 50, "wrote"]
    whole = tokens_of(jsonl(tmp_path / "a.jsonl", texts), tokenizer=folder)
    monkeypatch.setattr(documents, "_PIECE_CHARS", 17)
    monkeypatch.setattr(documents, "_BATCH_CHARS", 100)
    assert tokens_of(jsonl(tmp_path / "b.jsonl", texts), tokenizer=folder) == whole


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "quoted.csv", "a.parquet"])
def test_a_record_past_the_limit_is_refused(tmp_path, tokens_of, monkeypatch, name):
    monkeypatch.setattr(records, "MOST_CHARACTERS", 2**21)
    jsonl(tmp_path / "a.jsonl", ["a" * 2**22])
    (tmp_path / "a.csv").write_text("text\n" + "a" * 2**22)
    (tmp_path / "quoted.csv").write_text('text\n"' + ("a" * 63 + "\n") * 2**16)
    pa.parquet.write_table(pa.table({"text": ["a" * 2**22]}), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="more than 2,097,152 characters"):
        tokens_of(tmp_path / name)


@pytest.mark.parametrize(
    ("value", "cause"), [("[" * 10**5, "nested too deep"), ("9" * 10**4 + "}", "not valid JSON")]
)
def test_json_that_python_will_not_parse_is_refused_with_its_line(
    tmp_path, tokens_of, value, cause
):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b", "more": ' + value)
    with pytest.raises(UsageError, match=f"line 2 is {cause}"):
        tokens_of(tmp_path / "a.jsonl")


@pytest.mark.processes
@pytest.mark.parametrize(("start", "filler"), [(b'{"text": "', b"aaaa"), (b'{"a": [', b"{}, ")])
def test_four_gigabytes_in_a_small_gzip_are_refused_within_two(cli, start, filler):
    members = [gzip.compress(start), *[gzip.compress(filler * 2**22)] * 2**8]
    (cli.folder / "a.jsonl.gz").write_bytes(b"".join(members))
    job = cli.start("data.path=a.jsonl.gz", under=("prlimit", f"--data={2**31}"))
    job.finish(60).refused("which is the limit")


@pytest.mark.processes
def test_sigterm_during_tokenizing_leaves_no_partial_file(cli):
    (cli.folder / "a.jsonl.gz").write_bytes(
        gzip.compress(b'{"text": "%s"}\n' % (b"a" * 200) * 2**16) * 2**8
    )
    job = cli.start("data.path=a.jsonl.gz", JAXRIG_CACHE_DIR=str(cli.folder / "cache"))
    wait_for(lambda: [p for p in cli.folder.glob("cache/tokens/*.partial") if p.stat().st_size])
    job.process.terminate()
    assert job.finish(20).code == 143
    assert {path.suffix for path in cli.folder.glob("cache/tokens/*")} <= {".lock"}


def test_control_characters_in_names_do_not_reach_the_terminal(tmp_path, tokens_of, capsys):
    jsonl(tmp_path / "a\x1b[2J\r\x9b.jsonl", TEXTS)
    tokens_of(tmp_path)
    say("two\nlines")
    shown = capsys.readouterr().err
    assert "a\\x1b[2J\\r\\x9b.jsonl" in shown
    assert shown.endswith("two\nlines\n")
