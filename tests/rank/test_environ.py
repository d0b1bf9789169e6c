"""os.environ in a script, and what of it reaches XLA."""

import random
import sys

import pytest

from support import H100, RANKS, flags_of

pytestmark = pytest.mark.processes

SCHEDULER, TRITON = "xla_gpu_enable_latency_hiding_scheduler", "xla_gpu_enable_triton_gemm"
NEW, OLD = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
NAMES = ["XLA_FLAGS", NEW, OLD, "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "PINNED", "RANK", "A"]
VALUES = ["", "0", "0.5", f"--{TRITON}=true", "--xla_no_such_flag 'x", "\u00e9"]
OPERATIONS = [
    "env[{k}] = {v}",
    "env[{k}] += {v}",
    "del env[{k}]",
    "see(env[{k}])",
    "see(env.get({k}), {k} in env, os.getenv({k}), os.environb.get({k}.encode()))",
    "see(env.setdefault({k}, {v}))",
    "see(env.setdefault(key={k}, value=1))",
    "see(env.pop({k}))",
    "see(env.pop({k}, None))",
    "see(env.popitem())",
    "env.update({{{k}: {v}}})",
    "env |= {{{k}: {v}}}",
    "env[{k}] = 1",
    "env.clear()",
    "saved = env.copy(); env.clear(); env.update(saved)",
    "with mock.patch.dict(env, {{{k}: {v}}}): see(dict(env))",
    "with mock.patch.dict(env, {{{k}: {v}}}, clear=True): see(dict(env))",
    "see(type(env).__name__, len(env), copy.deepcopy(dict(env)))",
    "twin = copy.deepcopy(env); twin.setdefault({k}, {v}); see(dict(twin), sorted(vars(twin)))",
    "see(libc.getenv({k}.encode()))",
]
PLAYER = """
import copy, ctypes, os, sys
from unittest import mock
env, see, libc = os.environ, print, ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p
env.clear()
for line in open(sys.argv[1], encoding="utf-8"):
    try:
        exec(line)
    except Exception as error:
        see(repr(error))
    see(ascii(dict(env)))
"""
# What a rank does when the backend starts, for the tests that need no more of JAX than that.
AT_BACKEND = """
import gc, json
from jaxrig.rank.script_environ import Watched
next(each for each in gc.get_objects() if type(each) is Watched).freeze()
print(json.dumps(dict(os.environ)))
"""


def test_any_sequence_of_operations_gives_what_it_gives_under_python(cli):
    choose = random.Random(12).choice
    lines = [
        choose(OPERATIONS).format(k=repr(choose(NAMES)), v=repr(choose(VALUES)))
        for _ in range(5000)
    ]
    words = (cli.write("player.py", PLAYER), cli.write("operations", "\n".join(lines)))
    plain = cli.spawn([sys.executable, *words]).finish().ok().out
    settings = ("launch.processes=1", "xla=overlap", "++env.PINNED=1", f"++env.{NEW}=0.7")
    ours = cli(*settings, "--", *words).ok().out
    assert len(plain.splitlines()) > len(lines)
    assert ours.replace("[rank 0] ", "").splitlines() == plain.splitlines()


def at_backend(cli, code, *words, **environ):
    script = cli.write("job.py", f"import os\n{code}\n{AT_BACKEND}")
    result = cli("launch.output=first", *words, "--", script, **environ).ok()
    result.out = result.out.removeprefix("[rank 0] ")
    return result.json(), result.err


@pytest.mark.parametrize(
    ("code", "triton"),
    [
        ("os.environ['XLA_FLAGS'] += ' ' + OWN", "true"),
        ("os.environ.setdefault('XLA_FLAGS', OWN)", "false"),
        ("os.environ.clear(); os.environ['XLA_FLAGS'] = OWN", "true"),
    ],
)
def test_a_scripts_flags_join_the_launchers_and_a_default_yields_to_the_user(cli, code, triton):
    code = f"OWN = '--{SCHEDULER}=false --{TRITON}=true'\n{code}"
    environ, _ = at_backend(cli, code, "xla=[overlap,low_memory]", XLA_FLAGS=f"--{TRITON}=false")
    flags = flags_of(environ["XLA_FLAGS"])
    assert (flags[SCHEDULER], flags[TRITON]) == ("false", triton)
    assert "xla_gpu_memory_limit_slop_factor" in flags


@pytest.mark.parametrize(
    ("words", "users", "fraction"),
    [([], {OLD: "0.9"}, "0.9"), ([], {NEW: "0.9"}, "0.6"), ([f"++env.{NEW}=0.7"], {}, "0.7")],
)
def test_one_spelling_of_the_memory_fraction_is_left(cli, words, users, fraction):
    environ, _ = at_backend(cli, f"os.environ.setdefault({OLD!r}, '0.6')", *words, **users)
    assert (environ[OLD], NEW in environ) == (fraction, False)


def test_an_override_wins_unseen_and_a_scripts_variables_are_checked_like_the_users(cli):
    code = "os.environ.update(MY_TOKEN='own-value', XLA_PYTHON_CLIENT_PREALLOCATE='FALSE')"
    environ, said = at_backend(cli, code, "++env.MY_TOKEN=s3cr3t")
    assert (environ["MY_TOKEN"], "++env.MY_TOKEN wins" in said) == ("s3cr3t", True)
    assert "s3cr3t" not in said and "own-value" not in said
    (note,) = [line for line in said.splitlines() if "PREALLOCATE" in line]
    assert (environ["XLA_PYTHON_CLIENT_PREALLOCATE"], "the script" in note) == ("false", True)
    script = cli.write("bad.py", f"import os\nos.environ[{OLD!r}] = '85'\n{AT_BACKEND}")
    cli("--", script).refused("more than the whole GPU", "the script")


@pytest.mark.compiler
def test_a_script_that_turns_peer_to_peer_off_does_not_keep_ll128(cli, host):
    code = "assert 'LL128' in os.environ['NCCL_PROTO']; os.environ['NCCL_P2P_DISABLE'] = '1'"
    environ, _ = at_backend(cli, code, "nccl=single_host", **host(H100, H100, nvlink=2))
    assert "NCCL_PROTO" not in environ


def test_a_scripts_bad_flag_is_refused_and_a_late_one_is_reported(cli):
    bad = f"import os\nos.environ['XLA_FLAGS'] = '--{SCHEDULER}r=true'\n{AT_BACKEND}"
    cli("--", cli.write("bad.py", bad)).refused("the script", f"closest: {SCHEDULER}")
    late = f"import os\n{AT_BACKEND}\nos.environ['XLA_FLAGS'] = '--{TRITON}=true'"
    assert "has no effect" in cli("--", cli.write("late.py", late)).ok().err


@pytest.mark.compiler
def test_a_script_cannot_put_two_ranks_on_one_card(cli, host):
    code = "os.environ['CUDA_VISIBLE_DEVICES'] = '0'"
    gpus = host(H100, H100, H100) | {"CUDA_VISIBLE_DEVICES": "2,0"}
    environ, said = at_backend(cli, code, RANKS, **gpus)
    assert (environ["CUDA_VISIBLE_DEVICES"], environ["CUDA_DEVICE_ORDER"]) == ("2,0", "PCI_BUS_ID")
    assert "CUDA_VISIBLE_DEVICES is not used" in said
    environ, _ = at_backend(cli, code, "launch.processes=1", **gpus)
    assert environ["CUDA_VISIBLE_DEVICES"] == "0"


def test_ranks_get_the_variables_that_scripts_split_their_data_by(cli):
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE SLURM_PROCID SLURM_NTASKS JAXRIG_RANK"
    script = cli.write("job.py", "import os, sys\nprint(*map(os.getenv, sys.argv[1:]))")
    out = cli(RANKS, "--", script, *names.split(), SLURM_PROCID="0", SLURM_JOB_ID="1").ok().out
    assert sorted(out.splitlines()) == ["[rank 0] 0 2 0 2 0 2 0", "[rank 1] 1 2 1 2 1 2 1"]
