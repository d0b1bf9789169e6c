"""The types and limits of every config key. Defaults and meanings are in conf/."""

import re
from dataclasses import asdict, dataclass, field
from datetime import date
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le, Lt

from jaxrig.config.typed import (
    LIST,
    PAIRS,
    Count,
    Integer,
    Number,
    Pairs,
    Read,
    Real,
    Section,
    Whole,
    one_of,
    only,
)
from jaxrig.llama.config import LoraConfig, ModelConfig
from jaxrig.util.errors import UsageError
from jaxrig.util.paths import refuse_url


@dataclass(frozen=True)
class Precision:
    bytes: int
    dtype: str  # NumPy's and JAX's name
    holds_activations: bool  # whether a model can compute in it; if not, only its matmuls can


PRECISIONS = {
    "fp32": Precision(4, "float32", holds_activations=True),
    "bf16": Precision(2, "bfloat16", holds_activations=True),
    "fp8": Precision(1, "float8_e4m3fn", holds_activations=False),
}
COMPUTE_PRECISIONS = tuple(name for name, known in PRECISIONS.items() if known.holds_activations)


# Name -> what its devices split among them. The order is the mesh's: slowest link first, so that
# tp, which communicates most, stays inside a host.
MESH = {
    "dp": "the batch",
    "pp": "the layers",
    "fsdp": "the batch, the weights and the optimizer's state",
    "tp": "the heads and the MLP's columns",
}
MESH_AXES = tuple(MESH)
# The same axes in the order in which people name a layout.
AXES = (*(axis for axis in MESH if axis != "pp"), "pp")
BATCH_AXES = ("dp", "fsdp")


# What a record's field can be to its conversation.
COLUMNS = ("messages", "prompt", "completion", "reasoning", "system", "history", "tools", "weight")

TRANSFORMER = "jaxrig.workload.transformer.Transformer"
# Far above real use. Past them, a typing slip would take the host's memory before any error.
_MOST_GENERATED, _MOST_SAMPLES = 4096, 32
MOST_HOSTS = 4096
MOST_DEVICES_PER_HOST = 256
MOST_DEVICES = 65536
_MOST_EPOCHS = 10**9
_LONGEST_SAVE_SECONDS = 7 * 24 * 3600
PRESET_FORMAT = 1


def _day(value: Any) -> Any:
    try:
        date.fromisoformat(str(value))
    except ValueError:
        raise ValueError("write it as 2026-01-31") from None
    return value


def _option_name(value: Any) -> Any:
    if not re.fullmatch(r"[A-Za-z]\w*", str(value), re.ASCII):
        raise ValueError("use a letter, then letters, digits and _")
    return value


_Dtype = Annotated[str, one_of(*COMPUTE_PRECISIONS)]
_Seconds = Annotated[Real, Ge(1)]
_PerHost = Annotated[Count, Le(MOST_DEVICES_PER_HOST)]


@dataclass(frozen=True, kw_only=True)
class Rule(Section):
    """Settings that apply when every fact under `when` has one of the listed values."""

    when: Pairs = field(default_factory=dict)
    why: str = ""
    flags: Pairs = field(default_factory=dict)
    env: Pairs = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Option(Section):
    """One file of the `xla` or `nccl` group. It may leave out any of these."""

    flags: Pairs = field(default_factory=dict)
    env: Pairs = field(default_factory=dict)
    rules: Annotated[dict[str, Rule], PAIRS] = field(default_factory=dict)
    gpu_tuning: bool = True  # false drops the gpu group's flags and variables
    unroll: bool = False  # true unrolls the built-in model's layers where they fit
    overrides: Pairs = field(default_factory=dict)  # other config keys, in a preset
    format: Count = PRESET_FORMAT
    tuned: Pairs = field(default_factory=dict)  # where `jaxrig tune` found it


@dataclass(frozen=True, kw_only=True)
class GpuConfig(Section):
    name: str
    precision: str
    flash_attention: bool
    tuning_seq_len: Count
    flags: Pairs
    env: Pairs


@dataclass(frozen=True, kw_only=True)
class XlaConfig(Section):
    options: Annotated[dict[str, Option], PAIRS]
    flags: Pairs
    layer_parameters: Count | None

    @property
    def unroll(self) -> bool:
        return any(option.unroll for option in self.options.values())


@dataclass(frozen=True, kw_only=True)
class NcclConfig(Section):
    options: Annotated[dict[str, Option], PAIRS]


@dataclass(frozen=True, kw_only=True)
class PrecisionConfig(Section):
    name: _Dtype
    reduce: _Dtype
    # Only precision=fp8 sets these two.
    matmul: str | None = None  # of the layers' matmuls, where it is not `name`
    flags: Pairs = field(default_factory=dict)  # the XLA flags that it needs

    def __post_init__(self) -> None:
        if self.matmuls not in (self.name, "fp8"):
            remedy = f"use one of {self.name}, fp8"
            raise UsageError(f"precision.matmul is {self.matmul!r}", remedy=remedy)

    @property
    def matmuls(self) -> str:
        """The precision of the layers' matmuls: what `precision=` was set to."""
        return self.matmul or self.name

    @property
    def compute_bytes(self) -> int:
        return PRECISIONS[self.name].bytes

    @property
    def reduce_bytes(self) -> int:
        return PRECISIONS[self.reduce].bytes


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Section):
    fill: Annotated[str, one_of("auto", "hsdp", *AXES)]
    dp: Count | None
    fsdp: Count | None
    tp: Count | None
    pp: Count | None
    microbatches: Count | None
    cp: Count | None


@dataclass(frozen=True, kw_only=True)
class LaunchConfig(Section):
    mode: Annotated[str, one_of("auto", "per_gpu", "per_node")]
    processes: _PerHost | None
    nodes: Annotated[Count, Le(MOST_HOSTS)] | None
    node_rank: Whole | None
    coordinator: str | None
    scheduler: Annotated[str, one_of("auto", "none")]
    restarts: Whole
    join_seconds: _Seconds
    stall_seconds: Number
    exit_seconds: Number
    stop_seconds: Number
    host_seconds: Annotated[Real, Ge(3)]
    bind_cpus: bool
    compile_cache: bool
    output: Annotated[str, one_of("all", "first")]


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    steps: Count
    batch_per_device: Count
    seq_len: Count
    seed: Whole
    learning_rate: Number
    warmup_steps: Whole
    decay_steps: Count | None
    weight_decay: Number
    clip_norm: Number
    eval_every: Whole | None
    eval_sequences: Count
    accumulate: Count
    global_batch: Count | None
    epochs: Annotated[Real, Gt(0), Le(_MOST_EPOCHS)] | None


def _fields(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    path: str | None
    synthetic: bool
    dtype: Annotated[str, one_of("auto", "uint8", "uint16", "uint32", "int32", "int64")]
    tokenizer: str | None
    field: str | None
    columns: Annotated[dict[str, Annotated[list[str], Read(_fields)]], only(COLUMNS)]
    validation: str | None
    held_out: Annotated[Number, Le(0.5)] | None
    order: Annotated[str, one_of("shuffled", "strided")] | None
    loss: Annotated[str, one_of("answers", "all")] | None
    chat_template: str | None
    isolate: bool | None
    conversations: bool
    split: Annotated[str, one_of("content", "end")] | None
    date: Annotated[str, Read(_day)] | None
    most_left_out: Annotated[Number, Le(1)]

    def __post_init__(self) -> None:
        if self.path is not None and self.synthetic:
            raise UsageError("data.path and data.synthetic are both set", remedy="keep one")
        ways = {"data.field": self.field, "data.columns.messages": self.columns.get("messages")}
        pair = next((role for role in ("prompt", "completion") if self.columns.get(role)), None)
        given = [key for key, value in {**ways, f"data.columns.{pair}": pair}.items() if value]
        if len(given) > 1:
            raise UsageError(f"{given[0]} and {given[1]} both name what to read", remedy="keep one")

    @property
    def isolates(self) -> bool:
        return self.conversations if self.isolate is None else self.isolate

    @property
    def ordering(self) -> str:
        return self.order or "shuffled"


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    dir: str | None
    every: Count
    keep: Count
    timeout_seconds: Annotated[Count, Le(_LONGEST_SAVE_SECONDS)]
    save: bool | None

    def __post_init__(self) -> None:
        if self.save is False and self.dir is not None:
            raise UsageError(
                "checkpoint.dir is set, and checkpoint.save is false", remedy="keep one"
            )
        refuse_url(self.dir or "", "checkpoint.dir")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Section):
    dir: str | None
    dtype: _Dtype
    adapter: bool
    step: Count | None


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(Section):
    prompt: str | None
    system: str | None
    tokens: Annotated[Count, Le(_MOST_GENERATED)]
    temperature: Number
    samples: Annotated[Whole, Le(_MOST_SAMPLES)]


@dataclass(frozen=True, kw_only=True)
class RewriteConfig(Section):
    bf16: bool
    flash: bool
    activations: bool
    select: bool
    fp8: bool
    data_parallel: bool
    fsdp: bool
    remat: bool
    auto: bool
    donate: bool
    min_bytes: Number
    peak_gib: Annotated[Real, Gt(0)] | None
    min_flops: Number
    tolerance: Annotated[Real, Gt(0)] | None
    fp8_tolerance: Annotated[Real, Gt(0)]
    fp8_width: Count
    exclude: Annotated[tuple[str, ...], LIST]

    @property
    def edits_loss(self) -> bool:
        return self.bf16 or self.flash or self.fp8


@dataclass(frozen=True, kw_only=True)
class TargetConfig(Section):
    gpu: str | None
    count: Annotated[Count, Le(MOST_DEVICES)] | None
    per_host: _PerHost
    function: str | None
    ceilings: str | None
    host_gib: Number | None


@dataclass(frozen=True, kw_only=True)
class BenchConfig(Section):
    trials: Annotated[Integer, Ge(2)]
    steps: Count
    warmup: Whole
    timeout_seconds: _Seconds
    confidence: Annotated[Real, Ge(0.5), Lt(1)]
    min_effect: Number
    step_pattern: str | None
    loss_pattern: str | None
    ceilings: bool
    seconds: _Seconds | None
    compiles: Count


@dataclass(frozen=True, kw_only=True)
class TuneConfig(Section):
    name: Annotated[str, Read(_option_name)]
    seconds: _Seconds
    remat: bool
    layout: bool


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    gpu: GpuConfig
    xla: XlaConfig
    nccl: NcclConfig
    precision: PrecisionConfig
    model: ModelConfig
    parallel: ParallelConfig
    workload: Pairs
    launch: LaunchConfig
    train: TrainConfig
    data: DataConfig
    checkpoint: CheckpointConfig
    target: TargetConfig
    bench: BenchConfig
    tune: TuneConfig
    env: Pairs
    run_dir: str | None
    profile: bool
    export: ExportConfig
    generate: GenerateConfig
    rewrite: RewriteConfig
    lora: LoraConfig
    # The keys that the user set, in any way. jaxrig may choose the others to suit the data.
    given: tuple[str, ...] = field(default=(), compare=False)
    typed: tuple[str, ...] = field(default=(), compare=False)  # of those, on the command line

    def settings(self) -> dict[str, Any]:
        """As plain data, in the form of conf/config.yaml."""
        return {key: value for key, value in asdict(self).items() if key not in ("given", "typed")}

    @property
    def builtin(self) -> bool:
        """Whether the workload is the built-in class itself. `Sizing` tells of subclasses too."""
        return self.workload.get("_target_") == TRANSFORMER
