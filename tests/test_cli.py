import re
import subprocess
import sys

import pytest

from jaxrig.cli import interpret
from jaxrig.commands.help import COMMANDS, of_command
from jaxrig.config import groups
from jaxrig.config.groups import keys
from jaxrig.util.versions import VERSION, versions
from support import H100, ROOT
from support.in_process import InProcess

pytestmark = pytest.mark.processes


@pytest.fixture
def here(tmp_path, cache):
    return InProcess(tmp_path, cache)


@pytest.mark.parametrize(
    ("words", "mentions"),
    [
        ("explain a b", "one path"),
        ("doctor -- a.py", "takes no script"),
        ("--cfg hydra", "--cfg job"),
        ("--config-name", "needs a value"),
        ("-cn nowhere", "no config file nowhere"),
        ("-m train.steps=1,0", "1 or more"),
        ("bench.trial=3", "jaxrig bench --help"),
        ("HF_TOKEN=1", "++env.HF_TOKEN"),
        ("env hydra.run.dir=out", "run_dir"),
        ("benhc", "bench"),
        ("train.py", "jaxrig run -- train.py"),
        ("-- missing.py", "missing.py"),
        ("--", "no script"),
        ("--xla_gpu_triton_gemm_any=true", "++xla.flags.xla_gpu_triton_gemm_any"),
        ("xla=pipelind", "closest: pipelined"),
        ("xla=none,pipelined", "sweep"),
        ("train.step=5", "closest: train.steps"),
        ("steps=5", "train.steps"),
        ("++train.step=5", "closest: steps"),
        ("train.steps=many", "whole number"),
        ("train.steps=0", "1 or more"),
        ("train.learning_rate=nan", "learning_rate"),
        ("train.steps=(", "cannot read"),
        ("launch.mode=per_host", "per_node"),
        ("launch.nodes=2", "launch.node_rank"),
        ("launch.nodes=2 launch.node_rank=1", "launch.coordinator"),
        ("launch.processes=3 parallel=fsdp", "one of 1"),
        ("data.path=nowhere", "nowhere"),
        ("model.attention=cudnn", "gpu=cpu"),
        ("plan target.gpu=h1000", "closest: h100"),
        ("plan target.gpu=h100 target.count=12", "hosts"),
        ("bench bench.trials=1", "2 or more"),
        ("tune tune.name=auto", "built-in"),
    ],
)
def test_bad_input_exits_2_before_any_rank_starts(here, words, mentions):
    here(*words.split()).refused(mentions)
    assert not list(here.folder.glob("outputs/*/rank-*"))


def test_the_version_is_shown_and_recorded(here):
    assert here("--version").ok().out == f"jaxrig {VERSION}\n"
    assert versions()["jaxrig"] == VERSION


def test_the_command_line_overrides_jaxrig_args():
    invocation = interpret(["train.steps=2"], "bench train.steps=1 'data.path=my data'")
    assert invocation.command == "bench"
    assert [str(o) for o in invocation.overrides] == ["data.path=my data", "train.steps=2"]


def test_explain_takes_a_path_whatever_jaxrig_args_holds():
    invocation = interpret(["explain", "--json", "outputs"], "-m train.steps=1 -- a.py")
    assert (invocation.path, invocation.overrides, invocation.script) == ("outputs", (), ())


def schema_keys(here):
    """All but xla.options and nccl.options, which the groups fill."""
    names = []
    for section, values in here.config().items():
        if values and isinstance(values, dict):
            names += [f"{section}.{key}" for key in values if key != "options"]
        else:
            names.append(section)
    return names


def test_a_commands_help_lists_every_key_but_those_of_other_commands(here):
    names = schema_keys(here)
    assert sorted(names) == sorted(keys())
    own = {
        "run": ["generate"],
        "env": ["target"],
        "doctor": ["target"],
        "plan": ["target"],
        "bench": ["bench"],
        "tune": ["target", "bench", "tune"],
    }
    for command, sections in own.items():
        special = ("target", "bench", "tune", "export", "generate")
        others = tuple(f"{s}." for s in special if s not in sections)
        listed = re.findall(r"(?m)^  ([\w.]+)", of_command(command).partition("keys and")[2])
        assert sorted(listed) == sorted(n for n in names if not n.startswith(others)), command
    text = of_command("export")
    assert [n for n in names if n.startswith(("export.", "checkpoint.")) and n not in text] == []


def test_the_help_explains_every_key_and_option(here):
    text = "\n".join(map(of_command, COMMANDS))
    config = here.config()
    assert [key.name for key in keys().values() if not key.meaning] == []
    for group in groups.GROUPS:
        for option in groups.options(group, groups.packaged_dir()):
            assert re.search(rf"(?m)^  {option} +\S", text), option
    out = here("bench", "--help").ok().out
    assert f"bench.trials={config['bench']['trials']} " in out
    assert "export.dir" not in out


def test_the_manual_has_every_key_of_envs_json(here):
    page = (ROOT / "docs/settings.md").read_text()
    assert [key for key in here("env", "--json").json() if f"`{key}`" not in page] == []


def test_export_lines_keep_values_as_text(here):
    value = "a b'c\"$(touch hit)`touch hit`${x}"
    lines = here("env", "--export", f"++env.NOTE={value}").ok().out
    shell = subprocess.run(
        ["sh", "-c", f'{lines}\nprintf %s "$NOTE"'], cwd=here.folder, capture_output=True, text=True
    )
    assert shell.stdout == value
    assert not (here.folder / "hit").exists()


def test_env_lists_each_value_with_its_origin(cli, host):
    out = cli("env", "xla=overlap", NCCL_DEBUG="INFO", **host(H100, H100)).ok().out
    lines = {line.split()[0]: line for line in out.splitlines() if line.startswith("  ")}
    assert lines["--xla_gpu_enable_latency_hiding_scheduler=true"].endswith("xla=overlap")
    assert lines["NCCL_DEBUG=INFO"].endswith("your environment")


def test_the_parent_never_imports_jax(cli):
    code = """
import sys
from jaxrig.cli import main
from jaxrig.commands import bench, doctor, env, plan, run
from jaxrig.job import preflight
assert main(["env", "xla=pipelined"]) == 0
assert not {"jax", "jaxlib"} & set(sys.modules)
"""
    cli.spawn([sys.executable, "-c", code]).finish().ok()
