import pytest

from jaxrig.config import presets
from jaxrig.config.overrides import parse
from support import H100, flags_of

pytestmark = pytest.mark.processes  # XLA's parser is asked in a child

# As `jaxrig tune` writes format 1. This must load in every later release.
FORMAT_1 = """\
format: 1
gpu_tuning: false
tuned: {gpu: "NVIDIA B200", devices: 2, hosts: 1, jaxlib: "0.9.0", model: llama_1b}
flags: {xla_gpu_enable_pipelined_all_gather: "true", xla_gpu_enable_command_buffer: ""}
env: {CUDA_DEVICE_MAX_CONNECTIONS: "1"}
overrides: {launch.mode: per_node}
"""


def test_a_preset_of_format_1_loads_and_warns_on_other_hardware(cli, host):
    cli.write("presets/xla/old.yaml", FORMAT_1)
    result = cli("env", "--json", "xla=old", **host(H100, H100))
    settings = result.json()
    flags = flags_of(settings["env"]["XLA_FLAGS"])
    assert flags.pop("xla_gpu_enable_command_buffer") == ""
    assert list(flags.values()) in (["on"], ["true"])
    assert (settings["processes"], settings["env"]["CUDA_DEVICE_MAX_CONNECTIONS"]) == (1, "1")
    assert "tuned for gpu NVIDIA B200 (now NVIDIA H100 80GB HBM3), jaxlib 0.9.0" in result.err


def test_what_is_written_is_read_back_as_text_and_nothing_is_overwritten(here):
    values = {"A": "${oc.env:HOME}", "B": "1e9", "C": "on", "D": "a: b # c", "E": "\\${x}", "F": ""}
    path = here.folder / here.write("presets/xla/mine.yaml", "flags: {}\n")
    earlier = presets.write(path, env=values)
    assert earlier.read_text() == "flags: {}\n"
    assert here("env", "--json", "xla=mine").json()["env"].items() >= values.items()


def test_a_preset_can_build_on_a_packaged_option_in_yaml_as_people_write_it(here):
    text = "\ufeffdefaults:\r\n  - cublas\r\nflags:\r\n  xla_gpu_pipeline_all_gather: on\r\n"
    here.write(
        "presets/xla/my-set.yaml", text + "  xla_gpu_all_reduce_combine_threshold_bytes: 1e9\r\n"
    )
    flags = flags_of(here("env", "--json", "xla=my-set").json()["env"]["XLA_FLAGS"])
    assert flags["xla_gpu_enable_triton_gemm"] == "false"
    assert flags["xla_gpu_all_reduce_combine_threshold_bytes"] == "1000000000"
    assert len(flags) == 4  # two from cublas


@pytest.mark.parametrize(
    ("name", "text", "mentions"),
    [
        ("pipelined", "flags: {}", "built-in"),
        ("mine", "format: 2\nnovelty: 1", "upgrade jaxrig"),
        ("mine", "defaults: [mine]", "includes itself"),
        ("mine", "env: {A: 1, A: 2}", "twice"),
        ("mine", "flag: {}", "closest: flags"),
        ("mine", "flags: [a", "mine.yaml"),
        ("mine", "flags: --xla_gpu_triton_gemm_any", "name: value"),
        ("mine", "rules: {a: {when: {host: one}}}", "closest: hosts"),
    ],
)
def test_a_bad_preset_is_refused(here, name, text, mentions):
    here.write(f"presets/xla/{name}.yaml", text)
    here("env", f"xla={name}").refused(mentions)


def test_the_overrides_that_tune_writes_load(here):
    words = ["+workload.width=256", "++workload.dims=[1,2]", "+workload.name=null"]
    words += ["model.keep=[qkv,mlp]", "train.decay_steps=null", "data.field=010"]
    path = here.folder / here.write("presets/xla/won.yaml", "")
    presets.write(path, overrides=presets.overrides_section(parse(words)))
    assert here.config("xla=won") | {"xla": None} == here.config(*words) | {"xla": None}
    assert here.config("xla=won", "+workload.width=32")["workload"]["width"] == 32


def test_overrides_may_be_yaml_or_lack_their_plus_sign(here):
    text = "overrides: {workload.width: '256', train: {steps: 7}, model.keep: [qkv], run_dir: null}"
    here.write("presets/xla/mine.yaml", text)
    config = here.config("xla=mine")
    assert (config["workload"]["width"], config["train"]["steps"]) == (256, 7)
    assert (config["model"]["keep"], config["run_dir"]) == (["qkv"], None)


def test_yaml_does_not_retype_a_variable(here):
    texts = ["010", "1.10", "1.0", "1:30", "0x1F", "1_000", "1e9", "no", "True", "2025-01-01", "7"]
    lines = "".join(f"  V{i}: {text}\n" for i, text in enumerate(texts))
    here.write("presets/xla/mine.yaml", f"env:\n{lines}  NO: x\n")
    env = here("env", "--json", "xla=mine").json()["env"]
    assert [env[f"V{i}"] for i in range(len(texts))] == texts
    assert env["NO"] == "x"


def doubling(line, times=40):
    return "tuned:\n  k0: &k0 x\n" + "".join(
        f"  k{i}: {line.format(i=i, j=i - 1)}\n" for i in range(1, times)
    )


@pytest.mark.parametrize(
    "files",
    [
        {"p0": doubling("&k{i} [*k{j}, *k{j}]")},
        {"p0": doubling("${{.k{j}}}${{.k{j}}}")},
        {"p0": doubling("['${{..k{j}}}', '${{..k{j}}}']")},
        {"p0": "tuned: &a {b: *a}"},
        {"p0": "tuned: " + "[" * 100_000},
        {"p0": f"tuned: {{a: &a {'x' * 100_000}, b: [{'*a,' * 5000}]}}"},
        {"p0": "tuned: {a: '" + "${" * 5000 + "'}"},
        {"p0": "defaults: [p1@a, p1@b, p1@c]", "p1": f"tuned: {{a: [{'1,' * 4000}]}}"},
        {"p0": "#" * 2**21},
        {f"p{i}": f"defaults: [p{i + 1}]" for i in range(50)},
        {f"p{i}": f"defaults: [p{i + 1}@a, /xla/p{i + 1}@b]" for i in range(12)},
    ],
)
def test_a_preset_past_a_limit_is_refused(here, files):
    for name, text in files.items():
        here.write(f"presets/xla/{name}.yaml", text)
    here("env", "xla=p0").refused("limit")


@pytest.mark.parametrize(
    ("overrides", "words", "rate"),
    [
        ("{train.learning_rate: '5e-5'}", ["lora.rank=8"], 5e-5),
        ("{train: {learning_rate: 5.0e-5}}", ["lora.rank=8"], 5e-5),
        ("{train.learning_rate: '5e-5'}", ["lora.rank=8", "train.learning_rate=0.1"], 0.1),
        ("{lora.rank: 8}", ["lora.alpha=4"], 2e-4),
        ("{train.seed: 1}", ["lora.rank=8", "train={learning_rate:0.1}"], 0.1),
    ],
)
def test_loras_rate_is_only_a_default(here, overrides, words, rate):
    here.write("presets/xla/mine.yaml", f"overrides: {overrides}")
    assert here.config("xla=mine", *words)["train"]["learning_rate"] == rate


def test_typed_steps_replace_a_presets_epochs(here):
    here.write("presets/xla/mine.yaml", "overrides: {train.epochs: 2}")
    assert here.config("xla=mine")["train"]["epochs"] == 2
    assert here.config("xla=mine", "train.steps=3")["train"]["epochs"] is None
