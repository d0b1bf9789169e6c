"""Running jaxrig as a user does, and looking at what it left."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

from jaxrig.cluster.placement import Member
from jaxrig.commands.help import COMMANDS
from jaxrig.config.compose import compose
from jaxrig.config.layout import Devices
from jaxrig.config.overrides import parse
from jaxrig.hardware.catalog import CATALOG
from jaxrig.hardware.cudnn import assumed_capability
from jaxrig.hardware.inventory import Gpu
from jaxrig.job.resolve import Hardware, resolve
from jaxrig.llama import memory
from jaxrig.llama.sizing import LlamaSizing

ROOT = Path(__file__).parents[2]
NO_GPU = "there is no NVIDIA GPU"
H100 = "NVIDIA H100 80GB HBM3:9.0:80"
SMALL_H100 = "NVIDIA H100 80GB HBM3:9.0:8"
# The smallest model that has every part, and that every layout under test divides.
SMALL = ["model.width=32", "model.layers=2", "model.heads=4", "model.kv_heads=2"]
SMALL += ["model.mlp_width=64", "train.seq_len=16"]
RANKS = "launch.mode=per_gpu"  # for a script that does not show that it is written for them
EXAMPLE = "workload._target_=examples.linen_mlp.Regression"
# A test's job runs a few steps on a few numbers. Optimizing its machine code would double its time.
QUICK_COMPILES = "JAX_DISABLE_MOST_OPTIMIZATIONS"
NO_SAMPLES = "generate.samples=0"  # they cost a fine-tuning one more process and compile
_FOREIGN = ("XLA_", "JAX", "NCCL_", "SLURM_", "OMPI_", "PMIX_", "CUDA_DEVICE_", "MAKE", "MFLAGS")


def clean_environ():
    return {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}


def config_of(*words, generation="cpu", devices=1, hosts=1, memory_bytes=None):
    hardware = Devices(count=devices, per_host=devices // hosts, bytes=memory_bytes)
    return LlamaSizing().settle(compose(parse(words), generation, memory_bytes), hardware)


def job_on(config, devices=1, hosts=1, gib=None, nvlink=False, script=False, **environ):
    """A composed config, resolved for that many devices of its generation."""
    own, capability = range(devices // hosts), assumed_capability(config.gpu.name)
    facts = {"name": "a GPU", "capability": capability, "memory_bytes": gib and gib * 2**30}
    peers = frozenset(own if nvlink else ())
    gpus = tuple(Gpu(index=n, uuid=str(n), nvlink_peers=peers, **facts) for n in own)
    if config.gpu.name == "cpu":
        gpus = ()
    members = tuple(Member(str(n), tuple(gpu.uuid for gpu in gpus)) for n in range(hosts))
    config = replace(config, launch=replace(config.launch, mode="per_gpu", processes=len(own)))
    hardware = Hardware(members=members, gpus=gpus, environ=environ)
    return resolve(config, hardware, ("job.py",) if script else ())


def assert_near_the_arithmetic(arm, *words):
    """`auto` rests on llama/memory.py. `arm` is what `plan` compiled of `words`, for H100s."""
    shape = {"devices": arm["devices"], "hosts": max(arm["devices"] // 8, 1)}
    gpu = {"generation": "hopper", "memory_bytes": CATALOG["h100"].memory_bytes}
    ratio = memory.peak_bytes(config_of(*words, **shape, **gpu)) / arm["peak_bytes"]
    assert 0.88 < ratio < 1.12, ratio


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"nothing happened in {seconds} s"
        time.sleep(0.02)
    return found


def losses(run_dir):
    path = Path(run_dir, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return {row["step"]: row["loss"] for row in (json.loads(x) for x in lines if x.endswith("\n"))}


def flags_of(text):
    return dict(word.removeprefix("--").split("=", 1) for word in text.split())


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err[-4000:]
        return self

    def json(self):
        return json.loads(self.ok().out)

    def refused(self, *words):
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        assert "remedy:" in self.err
        for word in words:
            assert word in self.err


class Running:
    def __init__(self, command, folder, environ):
        self._out, self._err = (folder / f".{uuid.uuid4().hex}" for _ in range(2))
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environ, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def output(self):
        return self._out.read_text(errors="replace"), self._err.read_text(errors="replace")

    def wait_to_print(self, text, times=1):
        def printed():
            alive = self.process.poll() is None
            found = "".join(self.output()).count(text) >= times
            assert found or alive, self.output()
            return found

        wait_for(printed)
        return self

    def finish(self, seconds=400):
        return Result(self.process.wait(seconds), *self.output())


class Cli:
    """`jaxrig` in a folder of its own, on a host that looks as if it had no GPU."""

    def __init__(self, folder, cache):
        self.folder, self._mark, self._started = folder, uuid.uuid4().hex, []
        self.environ = clean_environ() | {
            "JAXRIG_CACHE_DIR": str(cache),
            "JAXRIG_PLATFORM": "cpu",
            "TEST_MARK": self._mark,
        }
        if not (folder / "examples").exists():
            (folder / "examples").symlink_to(ROOT / "examples")

    def start(self, *words, under=(), **environ):
        command = [*under, sys.executable, "-P", "-m", "jaxrig", *map(str, words)]
        runs = not (COMMANDS.keys() - {"run"}) & {*command}
        if runs and any(word.startswith("model.pretrained=") for word in command):
            environ = {"JAXRIG_ARGS": NO_SAMPLES} | environ
        return self.spawn(command, **environ)

    def spawn(self, command, **environ):
        self._started.append(Running(command, self.folder, self.environ | environ))
        return self._started[-1]

    def __call__(self, *words, **environ):
        return self.start(*words, **environ).finish()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return name

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def processes(self):
        """Those that descend from this object's commands, by a mark in their environment."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
        return found

    def assert_no_process_left(self):
        wait_for(lambda: not self.processes(), seconds=5)

    def close(self):
        for running in self._started:
            running.process.kill()
            running.process.wait()
