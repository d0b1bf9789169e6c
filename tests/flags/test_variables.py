import contextlib
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrig.flags.environment import Layer, merge
from jaxrig.util.errors import UsageError

FRACTION, PREALLOCATE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"
INTERFACE = socket.if_nameindex()[0][1]


def checked(**env):
    return merge([Layer("the test", env=env)])


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        (PREALLOCATE, "FALSE", "false"),
        (PREALLOCATE, "off", "false"),
        (PREALLOCATE, '"false"\r', "false"),
        (FRACTION, "'0.9'", "0.9"),
        ("NCCL_DEBUG", "INFO # for now", "INFO"),
        ("NCCL_PROTO", "\u201cLL, SIMPLE\u201d", "LL,SIMPLE"),
        ("NCCL_P2P_DISABLE", "true", "1"),
        ("NCCL_BUFFSIZE", "4MB", "4194304"),
        ("NCCL_IB_TIMEOUT", "010", "10"),
        ("JAX_OPTIMIZATION_LEVEL", "o1", "O1"),
        ("JAX_PLATFORMS", "CPU", "cpu"),
    ],
)
def test_what_its_reader_would_misread_is_repaired(name, typed, meant):
    merged = checked(**{name: typed})
    assert merged.applied_to({name: typed})[name] == meant
    assert len(merged.notes) == 1


@pytest.mark.parametrize(
    "env",
    [
        {FRACTION: "3.2", "TF_FORCE_UNIFIED_MEMORY": "true"},
        {FRACTION: "", PREALLOCATE: "False", "NCCL_LL_BUFFSIZE": "-2", "NCCL_PXN_DISABLE": "1"},
        {"NCCL_SOCKET_IFNAME": f"nosuch7,{INTERFACE[0]}", "NCCL_ALGO": "allreduce:^tree"},
        {"NCCL_SOCKET_IFNAME": "^nosuch7", "NCCL_DEBUG": "info", "MINE": "'010' # x"},
        {"NCCL_SOCKET_IFNAME": f"={INTERFACE}"},
    ],
)
def test_what_is_right_is_left_alone(env):
    merged = checked(**env)
    assert (merged.variable_values, merged.notes) == (env, ())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (FRACTION, "85"),
        (FRACTION, "85%"),
        (FRACTION, "0,9"),
        (FRACTION, "nan"),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "1.5"),
        (PREALLOCATE, "flase"),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "async"),
        ("CUDA_DEVICE_MAX_CONNECTIONS", "0"),
        ("NCCL_BUFFSIZE", "large"),
    ],
)
def test_what_has_no_plain_meaning_is_refused(name, value):
    with pytest.raises(UsageError, match=f"(?s){value}.*set by: +the test"):
        checked(**{name: value})


@pytest.mark.parametrize(
    ("name", "value", "mentions"),
    [
        ("NCCL_SOCKET_IFNAME", "nosuch7", INTERFACE),
        ("NCCL_SOCKET_IFNAME", f"={INTERFACE[0]}", "selects no device"),
        ("NCCL_IB_HCA", "nosuch_0:1", "selects no device"),
        ("NCCL_DEBUG", "DEBUG", "INFO"),
        ("XLA_PYTHON_CLIENT_PREALOCATE", "false", PREALLOCATE),
        ("XLA_FLAG", "--xla_dump_to=a", "XLA_FLAGS"),
    ],
)
def test_what_may_be_right_elsewhere_gets_a_warning(name, value, mentions):
    merged = checked(**{name: value})
    assert merged.variable_values == {name: value}
    assert mentions in merged.notes[0]


@given(
    st.sampled_from([FRACTION, PREALLOCATE, "NCCL_BUFFSIZE", "NCCL_PROTO", "NCCL_SOCKET_IFNAME"]),
    st.text("01.e-_kM'\" ,^=:ofn", max_size=8),
)
def test_a_repaired_value_needs_no_second_repair(name, text):
    once = None
    with contextlib.suppress(UsageError):
        once = checked(**{name: text}).variable_values
    assert once is None or checked(**once).variable_values == once
