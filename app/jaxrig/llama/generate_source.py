"""The model that answers: a checkpoint, an export or a pretrained one, with its text. Needs no JAX.

The launcher opens it for its tokenizer, and the rank opens it again for its tensors.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.numpy

from jaxrig.config.schema import Config
from jaxrig.data import hub, templates, tokenizer
from jaxrig.llama import config_json, export_folder, peft, pretrained, saved
from jaxrig.llama.config import ModelConfig
from jaxrig.util.errors import UsageError

REQUEST = "request.pickle"


@dataclass(frozen=True, kw_only=True)
class Request:
    models: list[Config]  # each names one; all have one architecture
    prompts: list[list[int]]
    stops: list[int]
    tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Source:
    model: ModelConfig
    tensors: saved.Tensors  # read when they are asked for
    config: Config  # whose keys name its tokenizer
    stops: list[int]
    context: int | None


def _stated(files: dict[str, Path]) -> tuple[list[int], int]:
    """The end tokens and the context, by a model's own files."""
    stops, context = [], 0
    for name in sorted(files.keys() & pretrained.DESCRIPTIONS):
        stated = config_json.read_json(files[name])
        stops += config_json.stops(stated)
        if name == config_json.CONFIG:
            context = config_json.context_of(stated)
    return stops, context


def _with_tokenizer_of(config: Config, files: dict[str, Path], otherwise: str | None) -> Config:
    own = str(files[tokenizer.MAIN].parent) if tokenizer.MAIN in files else otherwise
    data = replace(config.data, tokenizer=config.data.tokenizer or own)
    return replace(config, data=data)


def _checkpoint(config: Config) -> Source:
    model, tensors, files, record = saved.whole(config)
    stops, context = _stated(files)
    config = _with_tokenizer_of(config, files, None)
    if not tokenizer.source(config) and record["data"].get("data.tokenizer") != "bytes":
        raise UsageError(
            f"the run in {config.checkpoint.dir} had no tokenizer, so it cannot be given text",
            remedy="set data.tokenizer to the one that made its tokens",
        )
    return Source(
        model=model,
        tensors=tensors,
        config=config,
        stops=[*stops, *record["end_tokens"]],
        context=max(context, record["context"] or 0) or None,
    )


def _exported_adapter(folder: Path) -> dict[str, Any] | None:
    """Its adapter_config.json. Another trainer's may ask for what `peft.merged` does not do."""
    if not all((folder / name).exists() for name in (peft.CONFIG, export_folder.RECORD)):
        return None
    return config_json.read_json(folder / peft.CONFIG)


def _merged(base: pretrained.Weights, folder: Path, adapter: dict[str, Any]) -> saved.Tensors:
    try:
        stored = safetensors.numpy.load_file(folder / peft.WEIGHTS)
        trained = {n.removeprefix("base_model.model."): stored[n].astype("f4") for n in stored}
        tokens = adapter.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            tokens = tokens["embed_tokens"]
        yield from peft.merged(base, trained, adapter["lora_alpha"] / adapter["r"], tokens)
    except (safetensors.SafetensorError, OSError, LookupError, ValueError) as error:
        raise UsageError(
            f"cannot add the adapter in {folder} to {base.model.pretrained}: {error}",
            remedy="export it again, or set checkpoint.dir to its run's",
        ) from None


def _folder(config: Config, name: str) -> Source:
    signs = [config_json.CONFIG, peft.CONFIG, export_folder.RECORD]
    folder = hub.fetch(name, signs, pretrained.KEY)
    adapter = _exported_adapter(folder)
    base = adapter["base_model_name_or_path"] if adapter else name
    keys = config_json.read(config_json.folder_of(base) / config_json.CONFIG)
    model = config_json.with_keys(config.model, keys | {"pretrained": base})
    files = {path.name: path for path in pretrained.source_files(model)}
    if adapter:
        folder = hub.fetch(name, ["*"], pretrained.KEY)
        files |= {path.name: path for path in folder.iterdir()}
        config = _with_tokenizer_of(config, files, base)

    def tensors() -> saved.Tensors:
        weights = pretrained.Weights(model)
        weights.check_tied()
        yield from _merged(weights, folder, adapter) if adapter else peft.merged(weights, {}, 0)

    stops, context = _stated(files)
    return Source(model=model, tensors=tensors(), config=config, stops=stops, context=context)


def opened(config: Config) -> Source:
    if config.checkpoint.dir is not None:
        return _checkpoint(config)
    if config.model.pretrained is None:
        raise UsageError(
            "generate needs a model",
            remedy="set checkpoint.dir to a run's, or model.pretrained to an export or a hub id",
        )
    if config.export.step is not None:
        raise UsageError("export.step chooses a checkpoint", remedy="set checkpoint.dir too")
    return _folder(config, config.model.pretrained)


def decoded(words: tokenizer.Encoder, ids: list[int]) -> str:
    if isinstance(words, tokenizer.Bytes):
        return bytes(min(each, words.size - 1) for each in ids).decode(errors="replace")
    return words.tokenizer.decode(ids, skip_special_tokens=False)


def encoded(config: Config, words: tokenizer.Encoder) -> list[int]:
    """generate.prompt as a user's message, or as it is where there is no chat template."""
    prompt, system = str(config.generate.prompt), config.generate.system
    texts = templates.sources(config) if isinstance(words, tokenizer.Subwords) else {}
    if system is not None and not texts:
        raise UsageError(
            "generate.system needs a chat template, and this model has none",
            remedy="put that text into generate.prompt, or set data.chat_template",
        )
    if isinstance(words, tokenizer.Bytes):
        return list(prompt.encode())
    if not texts:
        return [*words.start, *words.ids_of_each([prompt])[0].tolist()]
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    template = templates.Template(texts, words.settings, config.data.date)
    text = template.render(messages, {}, prompt=True)
    for key, given in (("prompt", prompt), ("system", system or "")):
        if given.strip() not in text:
            raise UsageError(
                f"the chat template leaves out generate.{key}, or changes it",
                remedy="put all the text into generate.prompt, or set data.chat_template",
            )
    return words.ids_of_each([text])[0].tolist()


def ending(request: Request, answer: list[int]) -> tuple[list[int], str]:
    """An answer without its end token, and how it ended."""
    if answer[-1] in request.stops:
        return answer[:-1], f"stopped after {len(answer) - 1} tokens"
    return answer, f"did not stop in {len(answer)} tokens"
