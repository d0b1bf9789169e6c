"""Launch to first collective: `jaxrig run` against two bare JAX processes, on CPU."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Both arms run this file. Under jaxrig it gets no arguments, and JAX is distributed already.
RANK = """
import sys, time
import jax
if sys.argv[1:]:
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
        cluster_detection_method="deactivate",
    )
from jax.experimental import multihost_utils
assert multihost_utils.process_allgather(jax.numpy.ones(())).sum() == 2
print("collective", time.time())
"""


def seconds(commands: list[list[str]], folder: str) -> float:
    environ = os.environ | {"JAX_PLATFORMS": "cpu"}
    start = time.time()
    processes = [
        subprocess.Popen(
            command, cwd=folder, env=environ, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        for command in commands
    ]
    lines = b"".join(process.communicate()[0] for process in processes).splitlines()
    first, second = (float(line.split()[-1]) for line in lines if b"collective" in line)
    return max(first, second) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    times: dict[str, list[float]] = {"bare": [], "jaxrig": []}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rank.py").write_text(RANK)
        for _ in range(parser.parse_args().rounds):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            bare = [[sys.executable, "rank.py", address, rank] for rank in "01"]
            times["bare"].append(seconds(bare, folder))
            ours = [sys.executable, "-m", "jaxrig", "gpu=cpu", "--", "rank.py"]
            times["jaxrig"].append(seconds([ours], folder))
    for name, values in times.items():
        print(
            f"{name:7} median {statistics.median(values):.2f} s, "
            f"from {min(values):.2f} to {max(values):.2f} s"
        )
    ratio = statistics.median(times["jaxrig"]) / statistics.median(times["bare"])
    print(f"ratio of medians {ratio:.2f} (target: 1.3 or less). Measured on CPU.")
    # A bare rank that calls before the coordinator listens waits a second; the best runs do not.
    print(f"ratio of best runs {min(times['jaxrig']) / min(times['bare']):.2f}")


if __name__ == "__main__":
    main()
