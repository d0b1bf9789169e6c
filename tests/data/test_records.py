import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrig.data import records
from jaxrig.util.errors import UsageError

TEXTS = ['She wrote "à bientôt", twice;\nthen\t東京.', "NA", " 007 ", "one\u2028two\r\n"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ZSTD = pyarrow.compress(LINES.encode(), "zstd", asbytes=True)


def table(header=("id", "text"), texts=TEXTS, **dialect):
    file = io.StringIO()
    rows = [(number, text)[-len(header) :] for number, text in enumerate(texts)]
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue()


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=2)
    return file.getvalue()


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


FORMS = {
    "plain.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip(),
    "powershell.jsonl": LINES.encode("utf-16"),
    "blanks.jsonl": LINES + '{"text": null}\n{"text": ""}\n',
    "misnamed.txt": LINES,
    "lines.json.gz": gzip.compress(LINES.encode()),
    "lines.jsonl.bz2": bz2.compress(LINES.encode()),
    "quick.jsonl.bz2": bz2.compress(LINES.encode(), 1),
    "unpacked.jsonl.gz": LINES,
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + ZSTD,
    "lines.jsonl.xz": lzma.compress(LINES.encode()),
    "lines.jsonl.zst": ZSTD,
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({"Text": dict(enumerate(TEXTS))}),
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\nMy export;\r\n" + table(("ID", "TEXT "), delimiter=";") + ";\r\n",
    "column.csv": "My export\n\n" + table(("text",)),
    "tabs.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "plain.parquet": parquet(id=range(5), Text=[*TEXTS, None]),
    "packed.parquet.gz": gzip.compress(parquet(text=TEXTS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, tokens_of, name):
    tokens = tokens_of(write(tmp_path / name, FORMS[name]))
    assert bytes(tokens).decode() == "".join(text + "\0" for text in TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.jsonl", '{"text": "no", "body": "the words"}', "body"),
        ("a.jsonl", '{"page": {"body": "the words"}}', "page.body"),
        ("a.csv", "text,Body\nno,the words", "body"),
        ("a.parquet", parquet(text=["no"], body=["the words"]), "body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_field(tmp_path, tokens_of, name, content, field):
    assert bytes(tokens_of(write(tmp_path / name, content), field=field)) == b"the words\0"


@pytest.mark.parametrize("delimiter", "\t;|")
@pytest.mark.parametrize("text", ["words, text, more", "words,\nthen, text, more"])
def test_commas_in_a_table_with_another_delimiter_are_text(tmp_path, delimiter, text):
    path = write(tmp_path / "a.tsv", table(texts=[text] * 3, delimiter=delimiter))
    assert list(records.csv_texts(path, None)) == [text] * 3


@pytest.mark.parametrize("delimiter", "\t;|")
@pytest.mark.parametrize("header", [("text, short", "text"), ("title,text", "text")])
@pytest.mark.parametrize("text", ["no comma", "one, two", "one, text, three"])
def test_commas_in_a_header_with_another_delimiter_are_part_of_a_name(
    tmp_path, delimiter, header, text
):
    rows = [header, *[("first, second", text)] * 2, ("third", text)]
    path = write(tmp_path / "a.tsv", "".join(delimiter.join(row) + "\n" for row in rows))
    assert list(records.csv_texts(path, None)) == [text] * 3


def test_half_a_character_is_replaced_with_a_warning(tmp_path, tokens_of, capsys):
    path = write(tmp_path / "a.jsonl", '{"text": "cut \\ud83d"}')
    assert bytes(tokens_of(path)).decode() == "cut \ufffd\0"
    assert "half of a character" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"abc", "only 3 tokens"),
        ("a.txt", "some text".encode("utf-16-le"), "UTF-16"),
        ("a.txt", b"plain\n" * 5000 + "café au lait".encode("latin-1"), "line 5001 .*0xe9"),
        ("a.txt.gz", gzip.compress(b"some text")[:-6], "unfinished packed"),
        ("a.jsonl", LINES[:-9], "line 4 is not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.jsonl", '{"question": "Why?", "answer": "So."}', "'question', 'answer'.*data.field"),
        ("a.jsonl", LINES + '{"body": "x"}', "line 5 has no field 'text'"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "several fields"),
        ("a.jsonl", '{"text": ["a", "b"]}\n' * 2, "line 1: .*holds list"),
        ("a.jsonl", "[1, 2]\n[3, 4]", "token ids as a .npy"),
        ("a.csv", "id,text\n1,fine\n2,a comma, unquoted\n", "line 3 .*3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,more\n', "line 2 "),
        ("a.csv", "kind,body\ntext,words\ntext,more\n", "'kind', 'body'"),
        ("a.tsv", "kind\tbody\n1\tsome, text, here\n", "'kind', 'body'"),
        ("a.tsv", "text, short\tlabel\none, two\t1\n", "'text, short', 'label'"),
        ("a.csv", "text, short;text\none;two, three\n", "divided by ',' or by ';'"),
        ("a.parquet", parquet(text=[1, 2]), "holds int"),
        ("a.parquet", parquet(text=TEXTS)[:-9], "not a whole Parquet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_could_be_misread_is_refused(tmp_path, tokens_of, name, content, message):
    with pytest.raises(UsageError, match=f"(?s)(?=.*{name})(?=.*{message})"):
        tokens_of(write(tmp_path / name, content))


@settings(max_examples=40)
@given(texts=st.lists(st.text('a \n\r,;"\\[]{}é🙂'), max_size=5), block=st.integers(1, 30))
def test_any_text_comes_back_wherever_the_blocks_end(tmp_path_factory, texts, block):
    path = tmp_path_factory.getbasetemp() / "any"
    rows = [{"n": -1.5e10, "text": text, "ok": False} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK", block)
        for content in (json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
            assert list(records.json_texts(write(path, content), None)) == texts
    for delimiter in ",;\t":
        write(path, table(texts=texts, delimiter=delimiter))
        assert list(records.csv_texts(path, None)) == texts
