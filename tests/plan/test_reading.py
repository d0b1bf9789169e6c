"""The reader and the replay, on a program small enough to work out on paper."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.hardware.catalog import CATALOG
from jaxrig.plan import estimate, hlo, memory, operations
from jaxrig.plan.rates import Rates

H100 = CATALOG["h100"]
PROGRAM = """HloModule example

%gemm (a: bf16[4096,8192], b: bf16[8192,8192]) -> bf16[4096,8192] {
  %a = bf16[4096,8192]{1,0} parameter(0)
  %b = bf16[8192,8192]{1,0} parameter(1)
  ROOT %dot = bf16[4096,8192]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%stack (all: f32[100,1000], one: f32[1,1000], i: s32[]) -> f32[100,1000] {
  %all = f32[100,1000]{1,0} parameter(0)
  %one = f32[1,1000]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %put = f32[100,1000]{1,0} dynamic-update-slice(%all, %one, %i, %i)
}

%body (p: (bf16[4096,8192])) -> (bf16[4096,8192]) {
  %shard = bf16[1024,8192]{1,0} parameter(0)
  %start = ((bf16[1024,8192]{1,0}), bf16[8192,8192]{1,0}) all-gather-start(%shard), replica_groups=[1,8]<=[8]
FIRST
SECOND
}

ENTRY %main (x: f32[100,1000]) -> f32[100,1000] {
  %x = f32[100,1000]{1,0} parameter(0), metadata={op_name="a}b" stack_frame_id=1}
  %loop = (s32[], /*index=1*/f32[]) while(%x), body=%body, backend_config={"known_trip_count":{"n":"10"}}
  ROOT %stacked = f32[100,1000]{1,0} fusion(%x, %x, %x), kind=kLoop, calls=%stack
}
"""  # noqa: E501
MATMUL = (
    '  %y = bf16[4096,8192]{1,0} fusion(%shard), calls=%gemm, backend_config={"kind":"__triton"}'
)
CALL = '  %y = bf16[4096,8192]{{1,0}} custom-call(%shard), custom_call_target="{}"'
DONE = "  %done = bf16[8192,8192]{1,0} all-gather-done(%start)"
HIDDEN = PROGRAM.replace("FIRST", MATMUL).replace("SECOND", DONE)
EXPOSED = PROGRAM.replace("FIRST", DONE).replace("SECOND", MATMUL)
MATMUL_SECONDS = 3e-6 + 2 * 4096 * 8192**2 / (989e12 * 0.8 * 0.89) + 2**28 / (3352.32e9 * 0.85)
GATHER_SECONDS = 16e-6 + 7 * 3.4e-6 + 2**27 * 7 / 8 / (450e9 * 0.75)


def schedule(text):
    return operations.schedule(hlo.parse(text), 8)


@pytest.mark.parametrize(
    ("text", "hidden"), [(HIDDEN, True), (EXPOSED, False)], ids=["hidden", "exposed"]
)
def test_a_gather_beside_or_before_a_matmul(text, hidden):
    facts = estimate.read(schedule(text))
    (gather,) = facts["collectives"]
    assert (gather["bytes"], gather["times"], gather["overlapped"]) == (2**27, 10, hidden)
    assert (facts["matmuls"], facts["matmul_flops"]) == ({"triton": 10}, 20 * 4096 * 8192**2)
    times = estimate.estimate(schedule(text), H100, 8)
    exposed = 0 if hidden else 10 * GATHER_SECONDS
    assert times["exposed_comm_seconds"] == pytest.approx(exposed)
    slowed = 10 * GATHER_SECONDS * 0.19 / 1.19 if hidden else 0
    assert times["slowed_seconds"] == pytest.approx(slowed)
    step = 10 * MATMUL_SECONDS + exposed + slowed + 3e-6
    assert times["step_seconds"] == pytest.approx(step, rel=1e-5)
    assert sum(times["time_seconds"].values()) == pytest.approx(times["step_seconds"])
    low, high = times["step_seconds_range"]
    assert 0.8 * step < low < 0.95 * step < 1.05 * step < high < 1.3 * step
    longest = times["kernels"][0]
    assert (longest["shape"], longest["times"]) == ("bf16[4096,8192]", 10)
    assert longest["seconds"] == pytest.approx(10 * MATMUL_SECONDS)


def test_a_collective_marked_synchronous_is_exposed_wherever_its_done_stands():
    text = HIDDEN.replace("<=[8]", '<=[8], backend_config={"is_sync":true}')
    assert not estimate.read(schedule(text))["collectives"][0]["overlapped"]
    assert estimate.estimate(schedule(text), H100, 8)["exposed_comm_seconds"] == pytest.approx(
        10 * GATHER_SECONDS
    )


def test_a_group_with_one_gpu_per_host_has_one_network_card():
    exposed = estimate.estimate(schedule(EXPOSED), H100, 1)["exposed_comm_seconds"]
    assert exposed == pytest.approx(10 * (16e-6 + 7 * 14e-6 + 2**27 * 7 / 8 / (50e9 * 0.75)))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (MATMUL, CALL.format("mosaic_gpu_v2"), "mosaic_gpu_v2"),
        (MATMUL, CALL.format("__cublas$lt$groupedMatmul"), "__cublas$lt$groupedMatmul"),
        (MATMUL, CALL.format("__cudnn$blockScaledDot"), "__cudnn$blockScaledDot"),
        (" dot(", " ragged-dot(", "ragged-dot"),
        ("known_trip_count", "other", "a loop of unknown length"),
    ],
    ids=["mosaic", "grouped", "block-scaled", "ragged", "loop"],
)
def test_work_that_cannot_be_counted_leaves_only_a_lower_bound(old, new, named):
    program = schedule(HIDDEN.replace(old, new))
    facts, times = estimate.read(program), estimate.estimate(program, H100, 8)
    assert facts["uncounted"] == [named]
    assert any(named in caveat and "lower bound" in caveat for caveat in facts["caveats"])
    assert (times["step_seconds"], times["step_seconds_range"][1]) == (None, None)
    assert times["step_seconds_range"][0] > 0


def with_solver(call, size, ahead_of="  %loop ="):
    matrix = f"f32[{size},{size}]{{1,0}}"
    lines = f"  %m = {matrix} parameter(1)\n  %factor = {matrix} {call}\n"
    return schedule(HIDDEN.replace(ahead_of, lines + ahead_of))


QR = 'custom-call(%m), custom_call_target="cusolver_geqrf_ffi"'


@pytest.mark.parametrize(
    "call",
    [QR, 'custom-call(%m, %m), custom_call_target="__cublas$triangularSolve"', "cholesky(%m)"],
    ids=["qr", "solve", "cholesky"],
)
def test_an_initializers_factorization_leaves_the_estimate(call):
    program = with_solver(call, 512)
    without = estimate.estimate(schedule(HIDDEN), H100, 8)["step_seconds"]
    assert estimate.estimate(program, H100, 8)["step_seconds"] == pytest.approx(without, rel=0.01)
    (caveat,) = estimate.read(program)["caveats"]
    assert "leaves out the arithmetic" in caveat


@pytest.mark.parametrize(
    ("size", "ahead_of"),
    [(8192, "  %loop ="), (512, "  %start ="), (512, "  ROOT %stacked")],
    ids=["large", "in the loop", "after the loop"],
)
def test_another_factorization_leaves_only_a_lower_bound(size, ahead_of):
    assert estimate.uncounted(with_solver(QR, size, ahead_of)) == ["cusolver_geqrf_ffi"]


def test_a_sort_is_priced_by_its_bytes():
    program = schedule(HIDDEN.replace(MATMUL, CALL.format("__cub$DeviceRadixSort")))
    assert estimate.estimate(program, H100, 8)["step_seconds"] > 10 * GATHER_SECONDS


@pytest.mark.parametrize(
    ("dtype", "attribute", "gpu", "tflops"),
    [
        ("f8e4m3fn", "", "h100", 1979 * 0.71 * 0.93),
        ("f8e4m3fn", "", "a100", 312 * 0.87 * 0.89),
        ("f16", "", "v100", 125 * 0.8 * 0.89),
        ("bf16", "", "v100", 15.7 * 0.8 * 0.89),
        ("f32", "", "h100", 494 * 0.8 * 0.89),
        ("f32", ", operand_precision={highest,highest}", "h100", 66.9 * 0.89),
        ("f32", ", algorithm=dot_bf16_bf16_f32_x3", "h100", 989 * 0.8 * 0.89 / 3),
    ],
)
def test_a_matmul_runs_at_the_rate_of_its_format(dtype, attribute, gpu, tflops):
    text = HIDDEN.replace("%a = bf16", f"%a = {dtype}").replace("dims={0}", "dims={0}" + attribute)
    kernel = replace(schedule(text)[0].body[1], bytes=0)
    seconds = Rates(CATALOG[gpu], 8).kernel_seconds(kernel) - 3e-6
    assert 2 * 4096 * 8192**2 / seconds / 1e12 == pytest.approx(tflops, rel=0.01)


def test_the_peak_holds_what_is_still_to_be_read():
    text = """HloModule m, input_output_alias={ {0}: (0, {}, may-alias) }

ENTRY %main (w: f32[8]) -> f32[8] {
  %w = f32[8]{0} parameter(0), metadata={op_name="state[\\'params\\'][\\'w\\']"}
  %dead = f32[500]{0} negate(%w)
  %pair = (f32[100]{0:T(8)}, (f32[7]{0}, f32[9]{0})) custom-call(%dead)
  %kept = f32[100]{0} get-tuple-element(%pair), index=0
  %large = f32[1000]{0} negate(%w)
  ROOT %new = f32[8]{0} add(%kept, %large)
}
"""
    module = hlo.parse(text)
    assert [row["label"] for row in memory.temporaries(module)] == ["f32[1000]", "f32[100]"]
    assert memory.arguments(module) == [{"label": "state.params", "count": 1, "bytes": 32}]
    assert module.donated == {0}


def test_an_update_in_place_moves_only_its_slice():
    assert schedule(HIDDEN)[-1].bytes == 2 * 4000 + 4


def test_a_fingerprint_ignores_names_and_locations_but_not_order():
    renamed = HIDDEN.replace("%shard", "%part.7").replace("stack_frame_id=1", "stack_frame_id=2")
    assert hlo.fingerprint(HIDDEN) == hlo.fingerprint(renamed) != hlo.fingerprint(EXPOSED)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_the_three_notations_of_a_group_agree(sizes, data):
    axis = data.draw(st.integers(0, len(sizes) - 1))
    count = int(np.prod(sizes))
    expected = [i * int(np.prod(sizes[axis + 1 :])) for i in range(sizes[axis])]
    order = [i for i in range(len(sizes)) if i != axis] + [axis]

    def listed(numbers):
        return ",".join(map(str, numbers))

    mesh = ",".join(f"'a{i}'={size}" for i, size in enumerate(sizes))
    for text in (
        "{{" + listed(expected) + "},{99}}",
        f"[{count // sizes[axis]},{sizes[axis]}]<=[{listed(sizes)}]T({listed(order)})",
        f"mesh[{mesh}] {{'a{axis}'}}",
        f"mesh[{mesh}], device_ids=([{count}]) {{'a{axis}'}}",
    ):
        instruction = hlo.Instruction(
            "c", "f32[]", "all-reduce", "", f", replica_groups={text}, x={{1}}"
        )
        assert hlo.first_group(instruction, count) == expected


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("/venv/site-packages/flax/linear.py", "train.py:3"),
        ("/jaxrig/.venv/site-packages/flax/linear.py", "train.py:3"),
        ("/venv/site-packages/jaxrig/fp8.py", "fp8.py:7"),  # which `fp8_lost` looks for
    ],
)
def test_a_librarys_line_is_told_by_its_callers_but_not_jaxrigs_own(file, source):
    assert hlo.source_of(file, 7, "train.py:3") == source
