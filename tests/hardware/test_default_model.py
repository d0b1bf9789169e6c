"""`plan` on a host with a common GPU: it is found by its name, and the default model fits."""

import os
import sys

import pytest

from jaxrig.hardware.catalog import CATALOG

NVML_NAMES = {
    "t4": "Tesla T4",
    "a10": "NVIDIA A10",
    "a10g": "NVIDIA A10G",
    "rtx_3090": "NVIDIA GeForce RTX 3090",
    "rtx_4090": "NVIDIA GeForce RTX 4090",
    "rtx_5090": "NVIDIA GeForce RTX 5090",
    "rtx_a6000": "NVIDIA RTX A6000",
    "rtx_pro_6000": "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
    "l40": "NVIDIA L40",
    "gh200": "NVIDIA GH200 480GB",
    "h200_nvl": "NVIDIA H200 NVL",
    "h20": "NVIDIA H20",
    "gb200": "NVIDIA GB200",
    "b300": "NVIDIA B300 SXM6 AC",
}
ALL_GPUS = bool(os.environ.get("JAXRIG_TEST_ALL_GPUS"))
COMPILED_IN_PLAN_TESTS = ("v100", "a100", "l40s", "h100", "b200")
# What `plan` does before it compiles, for each GPU alone: one GPU holds the whole state, so it is
# the hardest case. It needs a process of its own, in which NVML is the stand-in.
RESOLVE_EACH = """
import json, sys
from jaxrig.config import arms, sizing
from jaxrig.flags.environment import MEMORY_FRACTION
from jaxrig.llama.memory import peak_bytes
from jaxrig.plan.planner import job_of

found = []
for index in range(int(sys.argv[1])):
    target = job_of(arms.Arm("default", ()), {"CUDA_VISIBLE_DEVICES": str(index)})
    fraction = target.environment.variable_values.get(MEMORY_FRACTION, sizing.MEMORY_FRACTION)
    limit = float(fraction) * target.gpu.memory_bytes
    found.append([target.gpu.name, target.shape.devices, peak_bytes(target.config) / limit])
print(json.dumps(found))
"""


def stand_in(key):
    gpu = CATALOG[key]
    return f"{NVML_NAMES[key]}:{gpu.capability[0]}.{gpu.capability[1]}:{gpu.memory_bytes >> 30}"


def keys_to_compile():
    """The GPU with the least memory of each compute capability that tests/plan leaves out."""
    if ALL_GPUS:
        return list(NVML_NAMES)
    covered = {CATALOG[key].capability for key in COMPILED_IN_PLAN_TESTS}
    smallest = {}
    for key in sorted(NVML_NAMES, key=lambda key: CATALOG[key].memory_bytes):
        if CATALOG[key].capability not in covered:
            smallest.setdefault(CATALOG[key].capability, key)
    return list(smallest.values())


@pytest.mark.processes
def test_each_gpu_is_found_and_the_default_model_fits_by_arithmetic(cli, host):
    command = [sys.executable, "-c", RESOLVE_EACH, str(len(NVML_NAMES))]
    found = cli.spawn(command, **host(*map(stand_in, NVML_NAMES))).finish().json()
    for key, (name, devices, share_of_limit) in zip(NVML_NAMES, found, strict=True):
        assert (name, devices) == (CATALOG[key].name, 1)
        assert 0 < share_of_limit <= 1, key


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.parametrize("key", keys_to_compile())
def test_the_default_model_compiles_and_fits(cli, host, key):
    """Two layers show that it compiles. The whole model takes a minute for each GPU."""
    depth = () if ALL_GPUS else ("model.layers=2",)
    (arm,) = cli("plan", "--json", *depth, **host(stand_in(key))).json()["arms"]
    assert arm["gpu"] == CATALOG[key].name
    assert arm["fits"]
    assert arm["matmul_flops"] >= arm["flops_per_step"]  # the program has all of the model's
