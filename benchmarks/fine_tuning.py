"""LoRA on one GPU by `jaxrig plan`'s estimate, and the preparing of conversations, on this CPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
LORA = "model=llama3_8b lora.rank=16 target.count=1 train.batch_per_device=2"
H100 = "target.gpu=h100 train.seq_len=4096 train.accumulate=16"
RTX_4090 = "target.gpu=rtx_4090 train.seq_len=2048"
# The words, and the least tokens/s or the most GiB that is aimed at.
CASES = {
    "H100, bf16": (H100, 12_473, None),  # measured by NVIDIA, with NeMo Automodel
    "H100, FP8": (f"{H100} precision=fp8", 16_000, None),
    "H100, bf16, packed conversations": (f"{H100} data.conversations=true", None, None),
    "RTX 4090": (RTX_4090, None, 24),
    "RTX 4090, int8 base, nothing kept": (f"{RTX_4090} lora.base=int8 model.remat=full", None, 12),
}
PREPARE = """
import sys
from jaxrig.config.compose import compose
from jaxrig.config.overrides import parse
from jaxrig.data.corpus import open_corpus
print(open_corpus(compose(parse(sys.argv[1:]), "cpu", None)).fill)
"""
CHAT = (
    "data.conversations=true data.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct model.vocab=49152"
)


def plan(words: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxrig", "plan", "--json", f"run_dir={folder}"]
        return json.loads(subprocess.check_output([*command, *words.split()]))["arms"][0]


def lora() -> bool:
    print("| llama3_8b, rank 16 | tokens/s, estimated | compiled peak | aim |\n|---|---|---|---|")
    all_met = True
    for name, (words, least, most) in CASES.items():
        arm = plan(f"{LORA} {words}")
        speed, gib = arm["tokens_per_step"] / arm["step_seconds"], arm["peak_bytes"] / 2**30
        met = arm["fits"] and speed >= (least or 0) and gib <= (most or gib)
        aim = f"{least:,} tokens/s" if least else f"{most} GiB" if most else "none"
        print(
            f"| {name} | {speed:,.0f} | {gib:.1f} GiB | {aim}{'' if met else ': missed'} |",
            flush=True,
        )
        all_met &= met
    return all_met


def write_conversations(path: Path, count: int) -> None:
    """One to four exchanges, whose lengths have a long tail, in the words of the manual."""
    words, chance = (ROOT / "docs/settings.md").read_text().split() * 2, np.random.default_rng(0)

    def message(role: str, typical: int) -> dict[str, str]:
        start, length = (
            chance.integers(len(words) // 2),
            1 + int(typical * chance.lognormal(0, 0.8)),
        )
        return {"role": role, "content": " ".join(words[start : start + length])}

    with path.open("w") as file:
        for _ in range(count):
            turns = [("user", 20), ("assistant", 60)] * chance.integers(1, 5)
            print(json.dumps({"messages": [message(*turn) for turn in turns]}), file=file)


def preparing(fewest: int) -> None:
    print("| conversations | seconds on CPU | peak memory | rows of 4,096 |\n|---|---|---|---|")
    for count in (fewest, 10 * fewest):
        with tempfile.TemporaryDirectory() as folder:
            write_conversations(path := Path(folder, "chat.jsonl"), count)
            words = [*CHAT.split(), f"data.path={path}", "train.seq_len=4096"]
            began = time.perf_counter()
            with subprocess.Popen(
                [sys.executable, "-c", PREPARE, *words],
                env=os.environ | {"JAXRIG_CACHE_DIR": folder},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            ) as child:
                fill, mib = float(child.stdout.read()), os.wait4(child.pid, 0)[2].ru_maxrss / 1024
        print(
            f"| {count:,} | {time.perf_counter() - began:.1f} | {mib:.0f} MiB | {fill:.1%} full |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["lora", "preparing"], default="lora")
    parser.add_argument("--conversations", type=int, default=10_000, help="and ten times as many")
    arguments = parser.parse_args()
    if arguments.part == "preparing":
        preparing(arguments.conversations)
    elif not lora():
        sys.exit(1)


if __name__ == "__main__":
    main()
