"""The command line and the loop of the three programs that `benchmarks/rewrite.py` plans."""

import argparse
import time

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--small", action="store_true", help="sizes for the CPU")
parser.add_argument("--by-hand", action="store_true", help="in bf16, with cuDNN's attention")
parser.add_argument("--steps", type=int, default=40)
options = parser.parse_args()
random = np.random.default_rng(0)


def counting_tokens(rows, length, vocab):
    """Each token is the one before plus 1, 2 or 3, so the best loss is log(3)."""
    return (random.integers(1, 4, (rows, length + 1)).cumsum(1) % vocab).astype(np.int32)


def train(next_batch, step):
    for number in range(options.steps):
        batch, start = next_batch(), time.perf_counter()
        loss = float(step(batch))
        print(f"step={number} loss={loss:.6f} step_time={time.perf_counter() - start:.4f}")
