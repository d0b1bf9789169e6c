import gzip
import io
import struct

import numpy as np
import pytest

from jaxrig.data.shards import token_shard
from jaxrig.util.errors import UsageError

IDS = np.random.default_rng(0).integers(500, size=3000)


def raw(dtype, ids=IDS):
    return ids.astype(dtype).tobytes()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def llm_c(magic, version, dtype):
    return struct.pack("<iii", magic, version, len(IDS)).ljust(1024, b"\0") + raw(dtype)


def index(code, width):
    """Of two sequences, in one document."""
    rest = struct.pack("<2i2q2q", 1000, 2000, 0, 1000 * width, 0, 2)
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 2) + rest


@pytest.mark.parametrize(
    "files",
    [
        *({"a.bin": raw(dtype)} for dtype in ("uint16", "uint32", "int64")),
        {"a.bin": npy(IDS)},
        {"a.bin": llm_c(20240520, 1, "uint16")},
        {"a.bin": llm_c(20240801, 7, "uint32")},
        {"a.bin": raw("uint16"), "a.idx": index(8, 2)},
        {"a.idx": index(4, 4), "a.bin": raw("int32")},
    ],
)
def test_every_form_gives_the_same_tokens(tmp_path, tokens_of, files):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert tokens_of(tmp_path) == tokens_of(tmp_path / next(iter(files))) == IDS.tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_the_width_is_found_for_any_vocabulary_and_length(tmp_path, dtype):
    random = np.random.default_rng(1)
    for vocab in (4, 12, 27, 65, 256, 300, 32000, 50257, 65536, 262144):
        for count in (64, 1000, 100_000):
            for ids in (random.integers(vocab, size=count), random.zipf(1.2, count) % vocab):
                if vocab - 1 <= np.iinfo(dtype).max:
                    (tmp_path / "a.bin").write_bytes(raw(dtype, ids))
                    assert token_shard(tmp_path / "a.bin", "auto").tokens == count, (vocab, count)


def test_one_byte_ids_are_read_when_they_are_named(tmp_path, tokens_of):
    (tmp_path / "a.bin").write_bytes(raw("uint8", IDS % 65))
    assert tokens_of(tmp_path, dtype="uint8") == (IDS % 65).tolist()


@pytest.mark.parametrize(
    ("files", "dtype", "message"),
    [
        ({"a.npy": b""}, "auto", "not a NumPy array"),
        ({"a.npy": npy(np.zeros(9))}, "auto", "float64"),
        ({"a.npy": npy(np.append(IDS, 600))}, "auto", "id 600 at position 3000.*vocabulary of 512"),
        ({"a.bin": raw("int32", np.append(IDS, -100))}, "auto", "token id -100"),
        ({"a.bin": b"12345678901"}, "auto", "data.dtype"),
        ({"a.bin": raw("uint32")}, "uint16", "seems to hold int32"),
        ({"a.bin": raw("uint16")}, "uint8", "seems to hold uint16"),
        ({"a.bin": raw("uint16")}, "uint32", "check data.dtype"),
        ({"a.bin": raw("float32")}, "auto", "float32"),
        ({"a.bin": b"Some words of plain text. " * 200}, "auto", "data.dtype=uint8"),
        ({"a.bin": llm_c(20240520, 1, "uint16")[:-2]}, "auto", "2,999 tokens.*says 3,000"),
        ({"a.bin": llm_c(20240522, 1, "uint16")}, "auto", "magic 20240522"),
        ({"a.bin": raw("uint16"), "a.idx": index(4, 4)}, "auto", "a.idx says 3,000"),
        ({"a.bin": raw("uint16"), "a.idx": index(8, 2)[:40]}, "auto", "not a whole Megatron"),
        ({"a.bin.gz": gzip.compress(raw("uint16"))}, "auto", "unpack it"),
        ({"a.bin": b"PK\x03\x04" + raw("uint16")}, "auto", "zip"),
        ({"a.bin": b"version https://git-lfs.github.com/spec/v1\n"}, "auto", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_be_misread_is_refused(tmp_path, tokens_of, files, dtype, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"(?s){message}"):
        tokens_of(tmp_path / next(iter(files)), dtype=dtype)
