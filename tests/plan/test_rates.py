"""The rates against published kernel measurements, and a host's own ceilings in their place."""

import json

import pytest

from jaxrig.hardware.catalog import CATALOG
from jaxrig.plan.operations import Kernel, Start
from jaxrig.plan.rates import Rates, load
from jaxrig.util.errors import UsageError

H100, MIB = CATALOG["h100"], 2**20
MEASURED = {
    "hardware": {"gpu": H100.name, "devices": 8, "hosts": 1},
    "matmuls": [{"dtype": "bfloat16", "size": 8192, "tflops": 350.0}],
    "collectives": [
        {"kind": "all-gather", "bytes": 16 * MIB, "seconds": 0.001},
        {"kind": "all-gather", "bytes": 128 * MIB, "seconds": 0.008},
    ],
}


def gather(size, devices=8):
    fixed = {"name": "", "dtype": "bf16", "synchronous": False, "prefetched": False}
    return Start(kind="all-gather", bytes=size, group=tuple(range(devices)), **fixed)


@pytest.mark.parametrize(
    ("gpu", "bus_gb_per_second", "within"),
    [("h100", (78, 179, 227, 301, 344), 0.08), ("b200", (85, 246, 349, 496, 591), 0.15)],
)
def test_bandwidth_grows_with_the_message_as_in_xlas_table(gpu, bus_gb_per_second, within):
    rates = Rates(CATALOG[gpu], 8)
    for mib, published in zip((4, 16, 32, 128, 1024), bus_gb_per_second, strict=True):
        bus = mib * MIB * 7 / 8 / rates.collective_seconds(gather(mib * MIB)) / 1e9
        assert bus == pytest.approx(published, rel=within)


@pytest.mark.parametrize(
    ("keys", "backward", "tflops"),
    [(4096, False, 591), (4096, True, 474), (8192, False, 644), (8192, True, 541)],
)
def test_attention_sustains_a_little_less_than_cudnns_benchmarks(keys, backward, tflops):
    kernel = Kernel(
        label="", bytes=0, flops=10**12, dtype="bf16", attention=True, backward=backward, keys=keys
    )
    assert 0.85 < 1 / Rates(CATALOG["h200"], 8).kernel_seconds(kernel) / tflops < 0.95


def test_a_hosts_ceilings_replace_the_published_rates(tmp_path):
    (tmp_path / "ceilings.json").write_text(json.dumps(MEASURED))
    own, published = Rates(H100, 8, load(str(tmp_path), H100)), Rates(H100, 8)
    assert own.matmul_rate("bf16") == pytest.approx(350e12)
    assert own.matmul_rate("fp8") / published.matmul_rate("fp8") == pytest.approx(0.5, rel=0.01)
    for mib in (16, 64, 1024):
        assert own.collective_seconds(gather(mib * MIB)) == pytest.approx(mib / 16_000)
    for devices in (4, 16):  # other groups cross the same slow links
        other = gather(128 * MIB, devices)
        assert own.collective_seconds(other) > 5 * published.collective_seconds(other)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        ("{", "not a file of ceilings"),
        ([], "not a file of ceilings"),
        ({"arms": []}, "it has no 'collectives'"),
        (MEASURED | {"matmuls": [{"dtype": "bfloat16", "tflops": 0}]}, "not a positive number"),
        (MEASURED | {"hardware": {"gpu": None, "devices": 2, "hosts": 1}}, "on the CPU"),
        (MEASURED | {"hardware": {"gpu": "NVIDIA H200", "devices": 8, "hosts": 1}}, "H200"),
    ],
)
def test_ceilings_that_do_not_apply_are_refused(tmp_path, content, cause):
    path = tmp_path / "ceilings.json"
    if content is not None:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UsageError, match=cause):
        load(str(path), H100)
