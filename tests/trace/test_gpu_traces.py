"""Traces laid out as XLA's are on a GPU, with made-up times. Here they count in milliseconds."""

import json
import random
import tracemalloc

import pytest

from jaxrig import cli
from jaxrig.bench.trials import enter
from jaxrig.config import overrides
from jaxrig.config.arms import Arm
from jaxrig.flags.parse import parse
from jaxrig.job.site import survey
from jaxrig.trace import find, wire
from jaxrig.trace.explanation import explain
from jaxrig.trace.programs import Operation, kind_of
from jaxrig.trace.reader import from_jaxlib
from jaxrig.util.errors import UsageError
from support.in_process import InProcess

GEMM, FLASH = "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_NNT", "cudnn_generated_fort_native_sdpa_sm90"
NCCL, ADD = "ncclDevKernel_AllGather_RING_LL", "loop_add_fusion"
PROGRAM = """HloModule jit_step, is_scheduled=true

ENTRY %main (a: bf16[8192,8192]) -> bf16[8192,8192] {
  %a = bf16[8192,8192]{1,0} parameter(0)
  ROOT %dot = bf16[8192,8192]{1,0} dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


def write(path, *streams, steps=5, period=10, operation="jit(step)/mlp", prefix="op."):
    """Each stream is one step's (kernel, start, duration)."""
    names = sorted({kernel for stream in streams for kernel, *_ in stream})
    text = 'planes { name: "/device:GPU:0" '
    for number, name in enumerate(names, 1):
        text += f"event_metadata {{ key: {number} value {{ id: {number} name: {name!r} }} }}"
    for number, name in enumerate(("hlo_module", "hlo_op", "name"), 1):
        text += f"stat_metadata {{ key: {number} value {{ id: {number} name: {name!r} }} }}"
    titles = [f"Stream #{number}(Compute)" for number in range(len(streams))]
    for title, stream in zip([*titles, "XLA Ops"], [*streams, streams[0]], strict=True):
        text += f"lines {{ name: {title!r} "
        for step in range(steps):
            for kernel, start, duration in stream:
                number = names.index(kernel) + 1
                text += f"""events {{ metadata_id: {number}
                    offset_ps: {round((step * period + start) * 1e9)}
                    duration_ps: {round(duration * 1e9)}
                    stats {{ metadata_id: 1 str_value: "jit_step" }}
                    stats {{ metadata_id: 2 str_value: "{prefix}{number}" }}
                    stats {{ metadata_id: 3 str_value: {operation!r} }} }}"""
        text += "}"
    profile = from_jaxlib("_profile_data", "jax.profiler", "ProfileData")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(profile.text_proto_to_serialized_xspace(text + "}"))
    return path


def of_rank(folder, rank, time="2030_01_01"):
    return folder / f"profile/rank-{rank}/plugins/profile/{time}/host.xplane.pb"


def advice_of(result):
    return [advice["kind"] for advice in result["advice"]]


def test_only_the_communication_that_nothing_hides_counts(tmp_path):
    compute = [(GEMM, 0, 4), (FLASH, 4, 2), (ADD, 8, 1)]
    result = explain({0: write(tmp_path / "t.xplane.pb", compute, [(NCCL, 3, 5)])})
    shares = {"matmul": 0.4, "attention": 0.2, "other": 0.1, "communication": 0.2, "idle": 0.1}
    assert result["shares"] == pytest.approx(shares)
    assert (result["steps"], result["step_seconds"]) == (4, pytest.approx(0.01))
    totals = {kernel["name"]: kernel["seconds"] for kernel in result["kernels"]}
    assert totals == pytest.approx({NCCL: 0.025, GEMM: 0.02, FLASH: 0.01, ADD: 0.005})
    assert (advice_of(result), result["slowest_rank"]) == (["exposed_collectives"], None)


def test_shares_equal_a_count_of_moments_for_any_streams(tmp_path):
    chance, order = random.Random(15), [GEMM, FLASH, ADD, NCCL]
    for _ in range(40):
        kernels = [(chance.choice(order), chance.randrange(40), 1 + i) for i in range(8)]
        kernels.append(("last", 0, 1))
        path = write(
            tmp_path / "t.xplane.pb", *([kernel] for kernel in kernels), steps=2, period=50
        )
        result = explain({0: path})
        moments = []
        for moment in range(50):
            running = {name for name, start, length in kernels if start <= moment < start + length}
            running |= {ADD} if "last" in running else set()
            moments.append(next((i for i, name in enumerate(order) if name in running), 4))
        assert list(result["shares"].values()) == pytest.approx(
            [moments.count(kind) / 50 for kind in range(5)], abs=1e-9
        )


@pytest.mark.parametrize(
    ("stream", "more", "advice"),
    [
        ([(GEMM, 0, 6), (FLASH, 6, 3.5)], {}, []),
        ([(GEMM, 0, 5)], {}, ["input_stall"]),
        ([(f"k{i}", i / 4, 0.1) for i in range(40)], {}, ["launch_bound"]),
        ([(GEMM, 0, 7), ("MemcpyH2D", 7, 3)], {}, ["host_copies"]),
        ([(GEMM, 0, 10)], {"operation": "BTNH,BSNH->BNTS/dot_general"}, ["attention_scores"]),
    ],
)
def test_advice_for_a_planted_fault_and_none_without(tmp_path, stream, more, advice):
    assert advice_of(explain({0: write(tmp_path / "t.xplane.pb", stream, **more)})) == advice


@pytest.mark.parametrize(
    ("kernel", "instruction", "operation", "kind"),
    [
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", "custom-call.3", {}, "matmul"),
        ("ampere_bf16_s16816gemm_bf16_128x128_ldg8", "", {}, "matmul"),
        ("gemm_fusion_dot_7", "", {"name": "attention/query/dot_general"}, "matmul"),
        ("gemm_fusion_dot_8", "", {"function": "attention", "batched": True}, "attention"),
        ("cudnn::fusion::compute_dot_do_o", "cudnn-fmha.2", {}, "attention"),
        ("fusion_3", "", {"name": "attn/softmax/exp"}, "attention"),
        ("fusion_3", "", {"name": "loss/log_softmax/exp"}, "other"),
        ("loop_convert_fusion", "loop_convert_fusion", {"name": "mlp/dot_general"}, "other"),
        ("Memset", "cublas-gemm.1", {}, "other"),
        ("psum.7", "psum.7", {"opcode": "all-reduce"}, "communication"),
        ("RaggedAllToAllKernelImpl", "ragged-all-to-all-start", {}, "communication"),
    ],
)
def test_kinds(kernel, instruction, operation, kind):
    assert kind_of(kernel, instruction, Operation(**operation)) == kind


def test_a_run_folder_gives_the_slowest_rank_the_estimate_a_page_and_a_profile(tmp_path, capsys):
    hardware = {"platform": "gpu", "gpu": "NVIDIA H100 80GB HBM3", "devices": 2, "hosts": 1}
    setup = {"env": {}, "origins": {}, "hardware": hardware}
    (tmp_path / "environment.json").write_text(json.dumps(setup))
    hostile = "<script>alert(1)</script>\x1b[2J"
    write(of_rank(tmp_path, 0), [(GEMM, 0, 5), (NCCL, 5, 5)])
    write(of_rank(tmp_path, 1), [(hostile, 0, 9.5), (NCCL, 9.5, 0.5)])
    write(of_rank(tmp_path, 1, "2029_12_31"), [("of an earlier run", 0, 1)])
    (tmp_path / "profile/step.hlo").write_text(PROGRAM)
    assert cli.main(["explain", "--json", str(tmp_path)]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["slowest_rank"], advice_of(result)) == (1, ["slow_rank"])
    assert {kernel["name"] for kernel in result["kernels"]} == {GEMM, NCCL, hostile}
    at_peak = 2 * 8192**3 / 989e12
    assert at_peak < result["estimate"]["seconds"]["matmul"] < 2 * at_peak
    assert cli.main(["explain", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert "estimated" in out and "\x1b[2J" not in out
    page = (tmp_path / "profile/explain.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page
    assert f"pgle_profile_file_or_directory_path={tmp_path}/profile/pgle.pb" in err
    assert b"op.1" in (tmp_path / "profile/pgle.pb").read_bytes()


SCRIPT = {"script": ["train.py"]}
FAST = SCRIPT | {"rewrite": {"bf16": True, "flash": True}}
BUILT_IN = {"workload": {"_target_": "jaxrig.workload.transformer.Transformer"}}


@pytest.mark.parametrize(
    ("gpu", "config", "start"),
    [
        ("NVIDIA H100 80GB HBM3", SCRIPT, "rewrite=fast, which"),
        ("NVIDIA H100 80GB HBM3", {"workload": {"_target_": "mine.Mine"}}, "rewrite=fast, which"),
        ("NVIDIA H100 80GB HBM3", FAST, "rewrite=flash is on, and left 2 (dropout at model.py:8)."),
        ("NVIDIA H100 80GB HBM3", BUILT_IN, "model.attention=cudnn"),
        ("Tesla T4", SCRIPT, "Tesla T4 has neither bf16"),
    ],
    ids=["script", "workload", "rewritten", "built in", "no bf16"],
)
def test_the_remedy_suits_what_was_run(tmp_path, gpu, config, start):
    dropout = {"rewrite": "flash", "operation": "attention", "reason": "dropout"}
    left = [dropout | {"source": "model.py:8", "count": 2}]
    contents = {
        "environment.json": {"env": {}, "origins": {}, "hardware": {"gpu": gpu}},
        "config.yaml": dict.fromkeys(("gpu", "xla", "nccl", "launch", "run_dir")) | config,
        "rewrites.json": {"format": 1, "summary": "", "changed": [], "left": left},
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(json.dumps(content))
    write(of_rank(tmp_path, 0), [(GEMM, 0, 10)], operation="BTNH,BSNH->BNTS/dot_general")
    (advice,) = explain(find.traces(tmp_path))["advice"]
    assert advice["remedy"].startswith(start)


def test_a_trace_with_cuda_graphs_says_so_and_gives_no_profile(tmp_path, capsys):
    graph = {"prefix": "command_buffer_", "operation": "jit(step)/dot_product_attention"}
    write(of_rank(tmp_path, 0), [(GEMM, 0, 6), (ADD, 6, 4)], **graph)
    setup = {"env": {}, "origins": {}, "hardware": {}}
    (tmp_path / "environment.json").write_text(json.dumps(setup))
    assert cli.main(["explain", "--json", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert advice_of(result) == ["cuda_graphs"]
    assert [kernel["kind"] for kernel in result["kernels"]] == ["matmul", "other"]
    assert sorted(path.name for path in tmp_path.glob("profile/*.*")) == [
        "explain.html",
        "explain.json",
    ]
    assert "pgle" not in err


@pytest.mark.parametrize(("prefix", "graphs_may_help"), [("op.", True), ("command_buffer_", False)])
def test_a_launch_bound_step_is_left_xlas_own_choice_of_graphs(tmp_path, prefix, graphs_may_help):
    stream = [(f"k{i}", i / 4, 0.1) for i in range(40)]
    advice = explain({0: write(tmp_path / "t.xplane.pb", stream, prefix=prefix)})["advice"][0]
    assert advice["kind"] == "launch_bound"
    assert ("CUDA graphs" in advice["remedy"]) == graphs_may_help
    assert "command_buffer=" not in advice["remedy"]  # any list would replace the wider default


def test_a_kernel_in_a_graph_is_found_in_the_program_by_its_name(tmp_path):
    def field(number, *parts):
        """Of a protobuf message, for a number under 16 and fewer than 128 bytes."""
        return bytes([number << 3 | 2, len(b"".join(parts))]) + b"".join(parts)

    instruction = field(2, field(1, b"loop_add_fusion.2"), field(7, field(2, b"mlp/add")))
    stored = field(5, field(6, field(1, field(3, instruction))))
    programs = field(4, field(2, field(2, b"jit_step(None)"), stored))
    path = write(tmp_path / "t.xplane.pb", [(f"{ADD}_2", 0, 9)], prefix="command_buffer_")
    path.write_bytes(path.read_bytes() + field(1, field(2, b"/host:metadata"), programs))
    assert [kernel["operation"] for kernel in explain({0: path})["kernels"]] == ["mlp/add"]


@pytest.mark.processes
def test_a_profiled_run_has_no_cuda_graphs_unless_they_are_asked_for(tmp_path, cache):
    here, flag = InProcess(tmp_path, cache), "xla_gpu_enable_command_buffer"

    def setting(*words, **environ):
        shown = here("env", "--json", "gpu=hopper", *words, **environ).json()
        return parse(shown["env"]["XLA_FLAGS"], "").flags.get(flag), shown["origins"].get(flag, "")

    assert setting() == (None, "")
    value, origin = setting("profile=true")
    assert (value, origin.split()[0]) == ("", "profile=true")
    assert setting("profile=true", f"++xla.flags.{flag}=+FUSION")[0] == "+FUSION"
    assert setting("profile=true", XLA_FLAGS=f"--{flag}=FUSION")[0] == "FUSION"
    arm = Arm("of a bench", overrides.parse(["gpu=hopper", "profile=true"]))
    with here.inside():
        assert flag not in enter(survey(arm.overrides), arm, ("a.py",)).job.environment.flags


def test_a_damaged_file_is_explained_or_refused_and_never_crashes(tmp_path):
    path = write(tmp_path / "t.xplane.pb", [(GEMM, 0, 4), (FLASH, 4, 2)])
    whole, chance = path.read_bytes(), random.Random(15)
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(UsageError, match="is not a JAX trace"):
            explain({0: path})
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            assert sum(explain({0: path})["shares"].values()) == pytest.approx(1)
        except UsageError as error:
            assert error.remedy


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "there is no file"),
        ("empty", "holds no trace"),
        ("notes.txt", "is not a JAX trace"),
        ("runs", "the traces of 2 runs"),
        ("idle.xplane.pb", "no kernel ran"),
    ],
)
def test_what_is_no_trace_is_refused(tmp_path, name, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("\nstep 1 loss 2.0\n")
    write(tmp_path / "idle.xplane.pb", [])
    for run in "ab":
        write(of_rank(tmp_path / "runs" / run, 0), [(GEMM, 0, 1)])
    with pytest.raises(UsageError, match=cause):
        explain(find.traces(tmp_path / name))


def test_a_trace_in_many_pieces_reads_as_it_does_whole(tmp_path, monkeypatch):
    streams = [(GEMM, 0, 4), (FLASH, 4, 2), (ADD, 8, 1)], [(NCCL, 3, 5)]
    traces = {0: write(tmp_path / "t.xplane.pb", *streams, steps=50)}
    whole = explain(traces)
    monkeypatch.setattr(wire.pieces, "__defaults__", (1,))
    ((_, plane),) = wire.planes(traces[0].read_bytes())
    assert len(list(wire.pieces(plane))) > 50
    assert explain(traces) == whole


def test_a_trace_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.xplane.pb").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(UsageError, match="the limit for a trace is 2"):
        explain({0: tmp_path / "t.xplane.pb"})


def test_explaining_takes_little_more_of_pythons_memory_than_the_trace(tmp_path, monkeypatch):
    stream = [(name, start, 0.5) for start, name in enumerate([GEMM, FLASH, ADD])]
    path = write(tmp_path / "t.xplane.pb", stream, steps=4000)
    monkeypatch.setattr(wire.pieces, "__defaults__", (2**14,))
    tracemalloc.start()
    try:
        explain({0: path})
        assert tracemalloc.get_traced_memory()[1] < 2.5 * path.stat().st_size
    finally:
        tracemalloc.stop()
