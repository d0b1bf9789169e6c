"""The weights of `model.pretrained`, read a share at a time. Needs no JAX."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16, which safetensors asks for by name)
import numpy as np
import safetensors

from jaxrig.data import hub
from jaxrig.llama import config_json
from jaxrig.llama.config import EMBEDDING, HEAD, ModelConfig, Parameter, parameters
from jaxrig.util import paths
from jaxrig.util.errors import UsageError
from jaxrig.util.folders import read_record, stamps

KEY = "model.pretrained"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
GENERATION = "generation_config.json"
DESCRIPTIONS = (config_json.CONFIG, GENERATION)
_DIGESTS_FORMAT = 1
_FLOATS = ("F32", "BF16", "F16")
_DERIVED = "rotary_emb.inv_freq"  # older files hold it, and Transformers computes it anew
_COMPARED_ROWS = 4096  # at a time


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Closed after each read: the pages of a file that stayed mapped would count as memory."""
    try:
        with safetensors.safe_open(path, framework="np") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(
            f"cannot read {path}: {error}",
            remedy="download it again; after a git clone, that is `git lfs pull`",
        ) from None


def _files(name: str) -> list[Path]:
    """By the index and not by a pattern: Mistral's folders hold the same weights twice."""
    folder = hub.fetch(name, [INDEX, WEIGHTS], KEY)
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise UsageError(
            f"{KEY}={name} has neither {WEIGHTS} nor {INDEX}",
            remedy="jaxrig reads only safetensors: load it in Transformers, and save_pretrained",
        )
    shards = sorted(set(config_json.read_json(folder / INDEX).get("weight_map", {}).values()))
    folder = hub.fetch(name, shards, KEY)
    return [folder / shard for shard in shards]


def source_files(model: ModelConfig) -> list[Path]:
    """What an export needs of the model, beside its weights and its tokenizer."""
    if model.pretrained is None:
        return []
    folder = hub.fetch(model.pretrained, DESCRIPTIONS, KEY)
    return [folder / name for name in DESCRIPTIONS if (folder / name).exists()]


def digest_of(files: list[Path]) -> str:
    """Of all tensors, however the files divide them. It is kept until one of the files changes."""
    name = hashlib.sha256(repr(stamps(sorted(files))).encode()).hexdigest()[:24]
    kept = paths.cache_dir() / "weights" / f"{name}.json"
    if known := read_record(kept, "digest"):
        return known["digest"]
    digests = {}
    for path in files:
        with _opened(path) as file:
            tensors = file.keys()
        for tensor in tensors:
            with _opened(path) as file:
                digests[tensor] = hashlib.sha256(file.get_tensor(tensor).tobytes()).hexdigest()
    digest = hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        paths.write_json(kept, {"format": _DIGESTS_FORMAT, "digest": digest})
    return digest


class Weights:
    """Opening fetches the files, and checks every tensor's shape against the config."""

    def __init__(self, model: ModelConfig) -> None:
        assert model.pretrained is not None
        self.model = model
        self.files: dict[str, Path] = {}
        self.kinds: dict[str, tuple[str, tuple[int, ...]]] = {}
        for path in _files(model.pretrained):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    tensor = file.get_slice(name)
                    self.files[name] = path
                    self.kinds[name] = (tensor.get_dtype(), tuple(tensor.get_shape()))
        self.folder = config_json.folder_of(model.pretrained)
        self._stamps = stamps(sorted({*self.files.values()}))
        self._stored_as = {}
        if model.tied and EMBEDDING not in self.files and HEAD in self.files:
            self._stored_as[EMBEDDING] = HEAD
            self.files[EMBEDDING] = self.files.pop(HEAD)
            self.kinds[EMBEDDING] = self.kinds.pop(HEAD)
        self._check()

    def digest(self) -> str:
        return digest_of(sorted({*self.files.values()}))

    def check_unchanged(self) -> None:
        """Since they were opened, so that what was read is what the digest stands for."""
        if stamps(sorted({*self.files.values()})) != self._stamps:
            raise UsageError(
                f"the weights of {KEY}={self.model.pretrained} changed while the run started",
                remedy="run it again once they are written",
            )

    def _mismatch(self, what: str) -> UsageError:
        return UsageError(
            f"the weights of {KEY}={self.model.pretrained} do not match its config.json: {what}",
            remedy="use the config.json that was saved with them, and all of their files",
        )

    def _check(self) -> None:
        unused = {name for name in self.kinds if not name.endswith(_DERIVED)}
        for parameter in parameters(self.model):
            for name in parameter.names(self.model):
                if name not in self.kinds:
                    raise self._mismatch(f"{name} is missing")
                dtype, shape = self.kinds[name]
                if shape != parameter.their_shape:
                    raise self._mismatch(f"{name} is {shape}, and not {parameter.their_shape}")
                if dtype not in _FLOATS:
                    raise self._mismatch(f"{name} is quantized, as {dtype}")
                unused.remove(name)
        if unused - {HEAD}:
            raise self._mismatch(f"{min(unused - {HEAD})} has no place in the model")

    def check_tied(self) -> None:
        """Some files store a tied head a second time. It must then really be the embedding."""
        if not self.model.tied or HEAD not in self.files:
            return
        for start in range(0, self.model.vocab, _COMPARED_ROWS):
            rows = (slice(start, min(start + _COMPARED_ROWS, self.model.vocab)),)
            if not np.array_equal(self.read(HEAD, rows), self.read(EMBEDDING, rows)):
                raise self._mismatch(f"the embeddings are tied, but {HEAD} differs")

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        with _opened(self.files[name]) as file:
            return file.get_slice(self._stored_as.get(name, name))[index]

    def tree(self) -> dict[str, Any]:
        """Our parameters, each as a `Lazy`."""
        root: dict[str, Any] = {}
        for parameter in parameters(self.model):
            node = root
            for key in parameter.path[:-1]:
                node = node.setdefault(key, {})
            node[parameter.path[-1]] = Lazy(self, parameter)
        return root


@dataclass(frozen=True)
class Lazy:
    """A parameter that reads only the part that it is asked for."""

    weights: Weights
    parameter: Parameter

    def _part(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        if self.parameter.transposed:
            return self.weights.read(name, index[::-1]).T
        return self.weights.read(name, index)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        names = self.parameter.names(self.weights.model)
        if not self.parameter.stacked:
            return self._part(names[0], index).astype(np.float32)
        return np.stack([self._part(name, index[1:]) for name in names[index[0]]], dtype=np.float32)
