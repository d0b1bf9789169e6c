import numpy as np
import pytest

from jaxrig.data.files import select
from jaxrig.util.errors import UsageError


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"rows": 3}' if name == "stats.json" else "some words")


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("train.bin", "val.bin README.md prepare.py input.txt meta.pkl"),
        ("web_train_01.bin web_train_02.bin", "web_val_00.bin"),
        ("train/0.parquet", "test/0.parquet validation/0.parquet dataset_info.json"),
        ("a.jsonl.gz b.csv c.txt", "dev.jsonl make.sh stats.json LICENSE"),
        ("a.md blood_test.txt interval.txt", "valid.txt figure.png"),
        ("a.txt b.txt c.txt d.txt", "prepare.py"),
        ("a.txt b.py", ""),
        ("wiki.train.txt", "wiki.test.txt"),
        ("main.py test_main.py", "README.rst stats.json"),
        ("val_0.bin val_1.bin", ""),
        ("docs.jsonl", "labels.npy"),
        # A split's word in a name that has a topic.
        ("cooking.jsonl web_design.jsonl web_dev.jsonl", "val.jsonl"),
        ("a.csv eval_harness_notes.parquet test_prep_questions.csv", ""),
        ("dev_docs/a.jsonl news/a.jsonl", "test/a.jsonl"),
        ("dog_training.jsonl form_validation.jsonl web_dev.jsonl", ""),
        ("math/train.jsonl web/css.jsonl web/web_dev.jsonl", "math/test.jsonl"),
        ("dev/setup.md guide/test/a.md install.md validation.md", ""),
        ("dev_notes_1.jsonl dev_notes_2.jsonl", ""),
        ("train/a.jsonl train/test.jsonl", "test/a.jsonl"),
        # Splits, with and without a `train` beside them.
        ("a.parquet", "validation-00000-of-00001-8f3ab12c.parquet split=test/0.parquet"),
        ("a.jsonl", "test_set.jsonl.gz dev-v1.1.jsonl wiki.valid.jsonl ValData.jsonl"),
        ("corpus.jsonl", "corpus_test.jsonl"),
        ("web_dev.jsonl web_dev_v2.jsonl", "web_dev_test.jsonl"),
        ("a.txt", "test/a.txt"),
        ("train.jsonl", "validation_matched.jsonl"),
        ("wiki.train.jsonl", "wiki.valid.jsonl wiki.test.jsonl"),
        ("wiki.train.raw", "wiki.test.raw"),
        ("cats/a.jsonl dog_training/train.jsonl", "dog_training/test.jsonl"),
    ],
)
@pytest.mark.parametrize("ending", ["", "/*", "/**"])
def test_what_a_folder_holds_besides_its_data_is_left_out(tmp_path, read, left_out, ending):
    fill(tmp_path, f"{read} {left_out} .git/config")
    found = select(f"{tmp_path}{ending}", "data.path", None)
    assert list(found.kinds) == [tmp_path / name for name in read.split()]
    assert set(found.left_out) == {tmp_path / name for name in left_out.split()}


@pytest.mark.parametrize("name", ["README.md", "val.bin"])
def test_a_file_that_is_named_is_read(tmp_path, name):
    fill(tmp_path, name)
    assert list(select(str(tmp_path / name), "data.path", None).kinds) == [tmp_path / name]


def test_a_folder_as_validation_leaves_out_its_training_split(tmp_path):
    fill(tmp_path, "train.bin val.bin")
    assert list(select(str(tmp_path), "data.validation", None).kinds) == [tmp_path / "val.bin"]


def test_a_folder_as_validation_keeps_what_is_about_training(tmp_path):
    fill(tmp_path, "cats.jsonl dog_training.jsonl")
    assert not select(str(tmp_path), "data.validation", None).left_out


def test_a_name_that_may_be_a_split_is_refused_until_it_is_settled(tmp_path):
    fill(tmp_path, "alpaca_train.jsonl gsm8k_test.jsonl")
    with pytest.raises(UsageError, match=r"gsm8k_test.jsonl may be.*\n.*data.validation"):
        select(str(tmp_path), "data.path", None)
    scored = select(str(tmp_path / "gsm8k_test.jsonl"), "data.validation", None)
    found = select(str(tmp_path), "data.path", None, scored)
    assert list(found.kinds) == [tmp_path / "alpaca_train.jsonl"]


@pytest.mark.parametrize(("stray", "data"), [("sample.npy", "a.jsonl"), ("index.csv", "a.tex")])
def test_a_stray_file_does_not_take_the_place_of_the_data(tmp_path, stray, data):
    fill(tmp_path, stray)
    (tmp_path / "download.tar").write_bytes(bytes(2 << 20))
    assert list(select(str(tmp_path), "data.path", None).kinds) == [tmp_path / stray]
    (tmp_path / data).write_text("some words\n" * 100_000)
    with pytest.raises(UsageError, match=f"two kinds of data.*{stray}.*{data}"):
        select(str(tmp_path), "data.path", None)


def test_links_are_followed_once_and_a_broken_one_is_named(tmp_path):
    fill(tmp_path, "elsewhere/a.txt data/b.txt")
    (tmp_path / "data/linked").symlink_to("../elsewhere")
    (tmp_path / "data/loop").symlink_to(".")
    found = select(str(tmp_path / "data"), "data.path", None)
    assert [path.name for path in found.kinds] == ["b.txt", "a.txt"]
    (tmp_path / "data/c.txt").symlink_to("gone")
    with pytest.raises(UsageError, match=r"c\.txt is a link to nothing"):
        select(str(tmp_path / "data"), "data.path", None)


def test_the_report_is_short_and_says_why(tmp_path, tokens_of, capsys):
    for name in ("val", *range(30)):
        np.save(tmp_path / f"{name}.npy", np.arange(10, dtype="int32"))
    tokens_of(tmp_path)
    total, read, left_out = capsys.readouterr().err.splitlines()
    assert total == "data.path: 300 tokens"
    assert read.endswith("and 26 more (NumPy, int32)")
    assert "val.npy" in left_out and "set data.validation" in left_out


def test_a_folder_with_only_a_readme_is_refused(tmp_path, tokens_of):
    fill(tmp_path, "README.md")
    with pytest.raises(UsageError, match=r"is empty.*\n.*left out: .*README"):
        tokens_of(tmp_path)
