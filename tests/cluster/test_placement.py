import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.cluster import launchers as cluster
from jaxrig.cluster import schedulers
from jaxrig.cluster.placement import Member, place
from jaxrig.util.errors import UsageError
from support import config_of

LAUNCH = config_of().launch
GPUS = tuple("abcd")


def ranks(members, launch=LAUNCH):
    """Rank to (host, its GPUs), over all launchers."""
    found = {}
    for index, member in enumerate(members):
        placement = place(members, index, launch)
        for rank, devices in enumerate(placement.devices, placement.first_rank):
            assert rank not in found
            found[rank] = (member.host, "".join(placement.visible[i] for i in devices))
    return [found[rank] for rank in range(placement.processes)]


@pytest.mark.parametrize(
    "members",
    [
        [Member(host, GPUS) for host in "01"],  # a task per host
        [Member(host, GPUS) for host in "00001111"],  # a task per GPU
        [Member(host, GPUS) for host in "01010101"],  # dealt round the hosts
        [Member(host, GPUS) for host in "0011"],  # two GPUs per task
        [Member(host, (gpu,)) for host in "01" for gpu in GPUS],  # bound per task
    ],
)
def test_every_gpu_gets_exactly_one_rank(members):
    assert ranks(members) == [(host, gpu) for host in "01" for gpu in GPUS]


def test_per_node_gives_one_process_all_of_a_hosts_gpus():
    launch = config_of("launch.mode=per_node").launch
    assert ranks([Member(host, GPUS) for host in "01"], launch) == [("0", "abcd"), ("1", "abcd")]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([Member("0", GPUS)] * 3, "evenly"),
        ([Member("0", ("a",))] * 2, "more tasks than GPUs"),
        ([Member("0", ())] * 257, "at most"),
        ([Member("0", GPUS), Member("1", GPUS[:2])], "node 0 has 4, node 1 has 2"),
        ([Member("0", GPUS), Member("0", GPUS[:2])], "overlapping"),
    ],
)
def test_uneven_shares_are_refused(members, message):
    with pytest.raises(UsageError, match=message):
        place(members, 0, LAUNCH)


labels = st.from_regex(r"[a-z][a-z0-9-]{0,5}", fullmatch=True)
numbers = st.from_regex(r"[0-9]{1,3}", fullmatch=True)


@given(
    st.lists(st.tuples(labels, numbers, st.sampled_from(["", "-99", ",5-7,9"])), min_size=1), labels
)
def test_the_first_host_of_a_slurm_list(parts, other):
    text = "".join(f"{label}[{first}{rest}]" for label, first, rest in parts)
    assert schedulers.first_host(f"{text},{other}") == "".join(
        label + first for label, first, _ in parts
    )


@given(st.sampled_from(["node0", "a.b-c", "127.0.0.1", "::1"]), st.integers(1, 65534), st.text())
def test_addresses_round_trip_and_other_text_is_refused(host, port, text):
    assert cluster.parse_address(cluster.join_address(host, port)) == (host, port)
    with contextlib.suppress(UsageError):
        assert 0 < cluster.parse_address(text)[1] < 65535
