"""What to try against fp32 matmuls and unfused attention, which depends on what was run."""

import json
from dataclasses import dataclass
from pathlib import Path

import yaml

from jaxrig.hardware import catalog
from jaxrig.job import files
from jaxrig.plan.rewriting import Rewriting
from jaxrig.rewrite import record

_CAST = "cast both inputs of each matmul to bfloat16"
_CUDNN = 'jax.nn.dot_product_attention(implementation="cudnn"), in 16 bits and at an even length'


@dataclass(frozen=True)
class Remedies:
    fp32_matmuls: str
    attention_scores: str


_OF_BUILT_IN = Remedies(
    "precision=bf16", "model.attention=cudnn, with precision=bf16 and an even train.seq_len"
)
OF_ANY_TRACE = Remedies(
    f"jaxrig run rewrite=fast, or {_CAST}; for the built-in model, precision=bf16",
    f"jaxrig run rewrite=fast, or {_CUDNN}; for the built-in model, model.attention=cudnn",
)


def _without_bf16(gpu: str) -> Remedies:
    return Remedies(
        f"{gpu} has no bf16, so rewrite= leaves them: compute in float16, with a scaled loss",
        f"{gpu} has neither bf16 nor cuDNN's attention, so rewrite= leaves it: compute in float16",
    )


def of_run(run_dir: Path | None) -> Remedies:
    setup = files.find(run_dir, "environment.json") if run_dir else None
    if not run_dir or not setup:
        return OF_ANY_TRACE
    gpu = catalog.identify(json.loads(setup.read_bytes())["hardware"].get("gpu") or "")
    if gpu and not catalog.lookup(gpu).peak_tflops("bf16"):
        return _without_bf16(catalog.lookup(gpu).name)
    config_file = files.find(run_dir, "config.yaml")
    if not config_file:
        return OF_ANY_TRACE
    config = yaml.safe_load(config_file.read_bytes())
    if "script" not in config and config["workload"]["_target_"].startswith("jaxrig."):
        return _OF_BUILT_IN
    asked = config.get("rewrite", {})  # the first release had no such key
    rewrites = files.find(run_dir, record.FILE)
    rewriting = Rewriting(
        bf16=asked.get("bf16", False),
        flash=asked.get("flash", False),
        left=json.loads(rewrites.read_bytes())["left"] if rewrites else (),
    )
    return Remedies(rewriting.remedy("bf16", _CAST), rewriting.remedy("flash", _CUDNN))
