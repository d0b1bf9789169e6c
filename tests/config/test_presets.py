import pytest

from jaxrig.config import presets
from support import H100, flags_of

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
    assert cli("env", "--json", "xla=old", "launch.mode=per_gpu").json()["processes"] == 2


def test_what_is_written_is_read_back_as_text_and_nothing_is_overwritten(cli):
    values = {"A": "${oc.env:HOME}", "B": "1e9", "C": "on", "D": "a: b # c", "E": "\\${x}", "F": ""}
    path = cli.folder / cli.write("presets/xla/mine.yaml", "flags: {}\n")
    earlier = presets.write(path, env=values)
    assert earlier.read_text() == "flags: {}\n"
    assert cli("env", "--json", "xla=mine").json()["env"].items() >= values.items()


def test_a_preset_can_build_on_a_packaged_option_in_yaml_as_people_write_it(cli):
    text = "\ufeffdefaults:\r\n  - cublas\r\nflags:\r\n  xla_gpu_pipeline_all_gather: on\r\n"
    cli.write(
        "presets/xla/my-set.yaml", text + "  xla_gpu_all_reduce_combine_threshold_bytes: 1e9\r\n"
    )
    flags = flags_of(cli("env", "--json", "xla=my-set").json()["env"]["XLA_FLAGS"])
    assert flags["xla_gpu_enable_triton_gemm"] == "false"
    assert flags["xla_gpu_all_reduce_combine_threshold_bytes"] == "1000000000"
    assert len(flags) == 3


@pytest.mark.parametrize(
    ("name", "text", "mentions"),
    [
        ("pipelined", "flags: {}", "built-in"),
        ("mine", "format: 2\nnovelty: 1", "upgrade jaxrig"),
        ("mine", "flag: {}", "closest: flags"),
        ("mine", "flags: [a", "mine.yaml"),
        ("mine", "flags: --xla_gpu_triton_gemm_any", "name: value"),
        ("mine", "rules: {a: {when: {host: one}}}", "closest: hosts"),
    ],
)
def test_a_bad_preset_is_refused(cli, name, text, mentions):
    cli.write(f"presets/xla/{name}.yaml", text)
    cli("env", f"xla={name}").refused(mentions)
