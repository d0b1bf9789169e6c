"""FP8's validation loss beside bf16's, after the same training on the same real text.

Any rounding sends training down another path, so one pair of runs shows nothing. Each seed gives a
pair, the learning rate is low and decays, and the gap comes with its interval.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from scipy import stats

CONFIDENCE = 0.95
COMMON = "launch.processes=1 data.held_out=0.01 train.eval_every=1000"
STARTS = {
    "scratch": "model=tiny train.steps=300 train.decay_steps=300 train.warmup_steps=30 "
    "train.learning_rate=1e-3 train.batch_per_device=8",
    "pretrained": "model.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct train.steps=20 "
    "train.decay_steps=20 train.warmup_steps=4 train.learning_rate=5e-5 train.seq_len=128 "
    "train.batch_per_device=2 train.eval_sequences=16",
}


def final_loss(precision: str, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = [*overrides, f"precision={precision}", f"run_dir={folder}"]
        subprocess.run([sys.executable, "-m", "jaxrig", *words], check=True, stdout=sys.stderr)
        return json.loads(Path(folder, "summary.json").read_text())["last_val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--start", choices=STARTS, default="scratch")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    setting = [*COMMON.split(), *STARTS[arguments.start].split(), *arguments.overrides]
    gaps = []
    for seed in range(arguments.seeds):
        bf16, fp8 = (final_loss(p, [*setting, f"train.seed={seed}"]) for p in ("bf16", "fp8"))
        gaps.append(fp8 / bf16 - 1)
        print(f"seed {seed}: bf16 {bf16:.4f}, fp8 {fp8:.4f} ({gaps[-1]:+.2%})", flush=True)
    if len(gaps) > 1:
        mean = statistics.fmean(gaps)
        low, high = stats.t.interval(CONFIDENCE, len(gaps) - 1, mean, stats.sem(gaps))
        print(f"FP8 over bf16: {mean:+.2%} ({CONFIDENCE:.0%} interval {low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    main()
