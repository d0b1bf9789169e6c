"""The reader and the replay, on a program small enough to work out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.hardware.catalog import CATALOG
from jaxrig.plan import estimate, hlo, operations, reading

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
DONE = "  %done = bf16[8192,8192]{1,0} all-gather-done(%start)"
HIDDEN = PROGRAM.replace("FIRST", MATMUL).replace("SECOND", DONE)
EXPOSED = PROGRAM.replace("FIRST", DONE).replace("SECOND", MATMUL)
MATMUL_SECONDS = 3e-6 + 2 * 4096 * 8192**2 / (989e12 * 0.75)
GATHER_SECONDS = 17e-6 + 2**27 * 7 / 8 / (450e9 * 0.8)


def schedule(text):
    return operations.schedule(hlo.parse(text), 8)


@pytest.mark.parametrize(
    ("text", "hidden"), [(HIDDEN, True), (EXPOSED, False)], ids=["hidden", "exposed"]
)
def test_a_gather_beside_or_before_a_matmul(text, hidden):
    facts = reading.read(schedule(text))
    (gather,) = facts["collectives"]
    assert (gather["bytes"], gather["times"], gather["overlapped"]) == (2**27, 10, hidden)
    assert (facts["matmuls"], facts["matmul_flops"]) == ({"triton": 10}, 20 * 4096 * 8192**2)
    times = estimate.estimate(schedule(text), H100, 8)
    exposed = 0 if hidden else 10 * GATHER_SECONDS
    assert times["exposed_comm_seconds"] == pytest.approx(exposed)
    assert times["step_seconds"] == pytest.approx(10 * MATMUL_SECONDS + exposed + 3e-6, rel=1e-5)


def test_a_collective_marked_synchronous_is_exposed_wherever_its_done_stands():
    text = HIDDEN.replace("<=[8]", '<=[8], backend_config={"is_sync":true}')
    assert not reading.read(schedule(text))["collectives"][0]["overlapped"]
    assert estimate.estimate(schedule(text), H100, 8)["exposed_comm_seconds"] == pytest.approx(
        10 * GATHER_SECONDS
    )


def test_a_group_with_one_gpu_per_host_has_one_network_card():
    exposed = estimate.estimate(schedule(EXPOSED), H100, 1)["exposed_comm_seconds"]
    assert exposed == pytest.approx(10 * (17e-6 + 2**27 * 7 / 8 / (50e9 * 0.8)))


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
