"""Make every variable that JAX, XLA, CUDA or NCCL reads say what the user meant, or refuse it.

There is no parser to ask, as there is for flags, and these readers rarely complain: to jaxlib,
PREALLOCATE=FALSE is true, and to NCCL, 4MB is 4 and 010 is 8. Other variables are left as typed.
"""

import difflib
import math
import os
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace

from jaxrig.config import secrets
from jaxrig.flags.check import FALSE, TRUE, Setting, whole_number
from jaxrig.util.errors import UsageError

MEMORY_FRACTION, OLD_MEMORY_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
UNIFIED_MEMORY = "TF_FORCE_UNIFIED_MEMORY"  # with it, a fraction above 1 spills to the host
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
CHECKED = ("XLA_", "NCCL_", "JAX_", CONNECTIONS, UNIFIED_MEMORY)  # how the names start

_BOOLEAN = re.compile(
    rf"XLA_PYTHON_CLIENT_PREALLOCATE|{UNIFIED_MEMORY}|JAX_(ENABLE_(X64|PGLE|COMPILATION_CACHE"
    r"|PREEMPTION_SERVICE|CHECKS)|DEBUG_(NANS|INFS)|DISABLE_JIT|LOG_COMPILES)"
)
_NCCL_SWITCH = re.compile(r"NCCL_\w+_(DISABLE|ENABLE)|NCCL_(CROSS_NIC|NET_GDR_READ)")
_WHOLE_NUMBER = re.compile(
    r"NCCL_(\w*(BUFFSIZE|CHUNKSIZE|NCHANNELS|NTHREADS|_CTAS)|NSOCKS_PERTHREAD"
    r"|IB_(TIMEOUT|RETRY_CNT|GID_INDEX|SL|TC|QPS_PER_CONNECTION))"
    rf"|{CONNECTIONS}|JAX_(NUM_CPU_DEVICES|PGLE_PROFILING_RUNS|PGLE_AGGREGATION_PERCENTILE)"
)
_MOST_CONNECTIONS = 32
# JAX raises on any other value, in every rank.
_CHOICES = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": ("default", "platform", "bfc", "cuda_async", "vmm", "address"),
    "JAX_OPTIMIZATION_LEVEL": ("O0", "O1", "O2", "O3", "UNKNOWN"),
    "JAX_MEMORY_FITTING_LEVEL": ("O0", "O1", "O2", "O3", "UNKNOWN"),
}
# A newer NCCL may know more words, so another one gets a warning and no refusal.
_NCCL_WORDS = {
    "NCCL_DEBUG": "VERSION WARN INFO ABORT TRACE NONE",
    "NCCL_PROTO": "SIMPLE LL LL128",
    "NCCL_ALGO": "RING TREE COLLNET COLLNETCHAIN COLLNETDIRECT NVLS NVLSTREE PAT",
}
_OFTEN_MISSPELT = (
    "XLA_FLAGS",
    MEMORY_FRACTION,
    OLD_MEMORY_FRACTION,
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "NCCL_SOCKET_IFNAME",
    "NCCL_P2P_DISABLE",
    "NCCL_IB_DISABLE",
    "JAX_PLATFORMS",
    "JAX_COMPILATION_CACHE_DIR",
    CONNECTIONS,
    *_CHOICES,
    *_NCCL_WORDS,
)
_SLIP_SIMILARITY = 0.9  # one letter off; NCCL_PXN_DISABLE is 0.88 of NCCL_P2P_DISABLE
_QUOTES = "'\"\u2018\u2019\u201c\u201d"


def _refusal(name: str, setting: Setting, fault: str, remedy: str) -> UsageError:
    return UsageError(f"{name}={setting.value!r} {fault}", set_by=setting.origin, remedy=remedy)


def _unwrapped(value: str) -> str:
    """Without the quotes, comment and line end that Docker's env files leave in a value."""
    value = re.sub(r"\s#\s.*", "", value).strip()
    while len(value) >= 2 and value[0] in _QUOTES and value[-1] in _QUOTES:
        value = value[1:-1].strip()
    return value


def fraction(setting: Setting) -> float:
    try:
        share = float(_unwrapped(setting.value or ""))
    except ValueError:
        share = math.nan
    if not 0 <= share < math.inf:
        raise _refusal(MEMORY_FRACTION, setting, "is not a fraction", "write it like 0.9")
    return share


def _boolean(name: str, value: str, setting: Setting) -> str:
    if value in ("0", "1", "true", "false", "True", "False"):
        return value
    if value.lower() not in (*TRUE, *FALSE, "t", "f"):
        raise _refusal(name, setting, "is neither true nor false", "write true or false")
    return "true" if value.lower() in (*TRUE, "t") else "false"


def _number(name: str, value: str, setting: Setting) -> str:
    if _NCCL_SWITCH.fullmatch(name) and value.lower() in TRUE + FALSE:
        return "1" if value.lower() in TRUE else "0"
    if name.startswith("NCCL_") and re.fullmatch(r"0x[\da-f]+", value, re.IGNORECASE):
        return value
    number = int(value) if re.fullmatch(r"[-+]?\d{1,20}", value) else whole_number(value)
    if number is None:
        raise _refusal(name, setting, "is not a whole number", "give one, or unset it")
    if name == CONNECTIONS and not 1 <= number <= _MOST_CONNECTIONS:
        raise _refusal(name, setting, "is out of range", f"give 1 to {_MOST_CONNECTIONS}")
    return str(number)


def _meant(name: str, setting: Setting) -> str:
    """The value as its reader must be given it."""
    value = _unwrapped(setting.value or "")
    if not value:
        return value
    if name == MEMORY_FRACTION:
        fraction(setting)
    if name == "JAX_PLATFORMS":
        return value.lower().replace(" ", "")
    if _BOOLEAN.fullmatch(name):
        return _boolean(name, value, setting)
    if _NCCL_SWITCH.fullmatch(name) or _WHOLE_NUMBER.fullmatch(name):
        return _number(name, value, setting)
    if name in _CHOICES:
        for choice in _CHOICES[name]:
            if choice.lower() == value.lower():
                return choice
        raise _refusal(name, setting, "is unknown", f"use one of {', '.join(_CHOICES[name])}")
    if name in (*_NCCL_WORDS, "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"):
        return re.sub(r"\s*,\s*", ",", value)
    return value


def _devices(name: str) -> list[str] | None:
    """This host's devices of the kind that the variable chooses among, if it chooses any."""
    try:
        if name == "NCCL_SOCKET_IFNAME":
            return [interface for _, interface in socket.if_nameindex()]
        if name == "NCCL_IB_HCA":
            folder = "/sys/class/infiniband"
            return sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    except OSError:
        pass
    return None


def _selects_any(value: str, devices: list[str]) -> bool:
    """As NCCL reads a list: of prefixes, or whole names after `=`; `^` excludes them."""
    excludes, value = value.startswith("^"), value.removeprefix("^")
    exact, value = value.startswith("="), value.removeprefix("=")
    names = tuple(entry.partition(":")[0] for entry in value.split(",") if entry)
    listed = [device in names if exact else device.startswith(names) for device in devices]
    return not all(listed) if excludes else any(listed)


def _doubts(name: str, value: str) -> Iterator[str]:
    """What is probably a mistake, but may be right on another host or with another NCCL."""
    if name not in _OFTEN_MISSPELT:
        for near in difflib.get_close_matches(name.upper(), _OFTEN_MISSPELT, 1, _SLIP_SIMILARITY):
            yield f"{name} looks like a slip for {near}"
    if not value:
        return
    if name in _NCCL_WORDS:
        known = _NCCL_WORDS[name].split()
        words = re.findall(r"\w+", re.sub(r"\w+:", "", value))  # `allreduce:` names a collective
        if unknown := [word for word in words if word.upper() not in known]:
            yield f"{name} has {unknown[0]}, and NCCL knows only {', '.join(known)}"
    if (devices := _devices(name)) is not None and not _selects_any(value, devices):
        present = ", ".join(devices) or "none"
        yield f"{name}={value} selects no device of this host, which has {present}"


def _check_fraction(variables: Mapping[str, Setting]) -> Iterator[str]:
    setting = variables.get(MEMORY_FRACTION)
    if setting is None or not setting.value:
        return
    share, unified = fraction(setting), variables.get(UNIFIED_MEMORY)
    if share > 1 and not (unified and (unified.value or "").lower() in TRUE):
        example = share / 100 if 10 <= share <= 100 else 0.9
        raise _refusal(
            MEMORY_FRACTION,
            setting,
            "is more than the whole GPU",
            f"write a fraction, like {example:g}; above 1 needs {UNIFIED_MEMORY}=true",
        )
    if share == 0:
        yield f"{MEMORY_FRACTION}={setting.value} leaves JAX no GPU memory ({setting.origin})"


def check(variables: Mapping[str, Setting]) -> tuple[dict[str, Setting], list[str]]:
    """The variables as their readers spell them, and a note for each one repaired or doubtful."""
    checked, notes = dict(variables), []
    for name, setting in variables.items():
        if secrets.is_hidden(setting.value) or not name.upper().startswith(CHECKED):
            continue
        value = _meant(name, setting)
        if value != setting.value:
            notes.append(f"read {name}={setting.value!r} as {value} ({setting.origin})")
            checked[name] = replace(setting, value=value)
        notes += [f"{doubt} ({setting.origin})" for doubt in _doubts(name, value)]
    return checked, [*notes, *_check_fraction(checked)]
