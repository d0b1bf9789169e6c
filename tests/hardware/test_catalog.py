import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.hardware import catalog, inventory
from jaxrig.hardware.catalog import CATALOG
from jaxrig.util.errors import UsageError


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXRIG_PRESETS", str(tmp_path))
    return lambda text, encoding="utf-8": (tmp_path / "catalog.yaml").write_text(text, encoding)


def test_every_gpu_is_found_by_its_key_and_its_name():
    for key, gpu in CATALOG.items():
        assert catalog.identify(gpu.name) == key
        for spelling in (key.upper().replace("_", "-"), key.replace("_", ""), gpu.name):
            assert catalog.lookup(spelling) is gpu


@pytest.mark.parametrize(
    "name",
    [
        *("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA L4-6Q", "NVIDIA L40S-24C", "GRID T4-8Q"),
        *("NVIDIA H200-141C", "NVIDIA A10-4Q", "NVIDIA T400", "NVIDIA H20-3e", "NVIDIA GB300"),
        *("NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA GeForce RTX 3090 Ti"),
    ],
)
def test_a_slice_or_a_relative_is_not_taken_for_the_card(name):
    assert catalog.identify(name) is None


def test_peaks_exist_for_just_the_units_of_the_generation():
    for gpu in CATALOG.values():
        units = inventory.abilities(inventory.generation(gpu.capability)).matmul_units
        assert {p for p in ("fp32", "fp16", "bf16", "fp8") if gpu.peak_tflops(p)} == set(units)
    with pytest.raises(ValueError, match="fp4"):
        CATALOG["h100"].peak_tflops("fp4")


def test_peaks_agree_with_cores_and_clocks():
    """A core does a power of two of fp16 FLOPs a cycle, so a sparse or mistyped figure shows."""
    per_cycle = {7: 1024, 8: 1024, 9: 4096, 10: 8192, 12: 1024}
    exceptions = {"a100": 2048, "a100_40gb": 2048, "a100_pcie": 2048, "h20": 1024}
    exceptions |= dict.fromkeys(("a10g", "l40", "rtx_3090", "rtx_4090", "rtx_5090"), 512)
    for key, gpu in CATALOG.items():
        flops = exceptions.get(key, per_cycle[gpu.capability[0]]) * gpu.cores * gpu.clock_ghz
        # Data-centre cards are rated below their top clock.
        assert 0.85 < gpu.fp16_tflops * 1000 / flops < 1.02, key
        if gpu.bf16_tflops:
            assert gpu.bf16_tflops == gpu.fp16_tflops == pytest.approx(2 * gpu.fp32_tflops, 0.03)
        if gpu.fp8_tflops:
            assert gpu.fp8_tflops == pytest.approx(2 * gpu.bf16_tflops, 0.02)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_user_adds_a_gpu_a_slice_and_a_correction(own, encoding):
    text = """
    A40: {like: rtx_a6000, name: NVIDIA A40, memory_bytes: 45 GiB, memory_bytes_per_second: 696e9}
    slice: {like: l4, name: NVIDIA L4-6Q, fp8_tflops: null}
    h100: {network_bytes_per_second: 25 GB/s}
    """
    own(text, encoding)
    a40 = CATALOG[catalog.identify("NVIDIA A40")]
    assert (a40.memory_bytes, a40.memory_bytes_per_second, a40.cores) == (45 * 2**30, 696e9, 84)
    assert catalog.identify("NVIDIA RTX A6000") == "rtx_a6000"
    assert CATALOG[catalog.identify("NVIDIA L4-6Q")].peak_tflops("fp8") is None
    assert catalog.lookup("NVIDIA H100 80GB HBM3").network_bytes_per_second == 25e9


@pytest.mark.parametrize(
    ("text", "mentions"),
    [
        ("a: [", "cannot read"),
        ("- a", "not a catalog"),
        ("a: {like: h100}", "no name"),
        ("a: {name: A}", "lacks capability"),
        ("a: {name: A, like: h101}", "h100"),
        ("h100: {core: 3}", "cores"),
        ("h100: {memory_bytes: 24}", "GiB"),
        ("h100: {bf16_tflops: 312e12}", "bf16_tflops"),
        ("h100: {clock_ghz: nan}", "clock_ghz"),
        ("h100: {capability: 6.1}", "7.0"),
        ("h100: {pattern: (}", "pattern"),
    ],
)
def test_a_mistake_in_the_users_catalog_is_named(own, text, mentions):
    own(text)
    with pytest.raises(UsageError, match=mentions) as raised:
        catalog.lookup("h100")
    assert raised.value.remedy
    assert "catalog.yaml" in raised.value.cause


@given(st.sampled_from(["memory_bytes", "cores", "capability"]), st.text("0189.e-+ GiB/snaf_"))
def test_any_text_gives_a_positive_figure_or_a_reason(key, text):
    with contextlib.suppress(UsageError):
        value = getattr(catalog.from_entry({key: text}, CATALOG["h100"]), key)
        assert value >= ((7, 0) if key == "capability" else 1)
