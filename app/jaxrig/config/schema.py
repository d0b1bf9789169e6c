"""The types and limits of every config key. Defaults and meanings are in conf/config.yaml."""

import re
from dataclasses import asdict, dataclass, field
from datetime import date
from typing import Any

from jaxrig.config.bounds import at_least, at_most, one_of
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


TRANSFORMER = "jaxrig.workload.transformer.Transformer"
# Far above real use. Past them, a typing slip would take the host's memory before any error.
MOST_HOSTS = 4096
MOST_DEVICES_PER_HOST = 256
MOST_DEVICES = 65536
_MOST_EPOCHS = 10**9
_LONGEST_SAVE_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Settings that apply when every fact under `when` has one of the listed values."""

    when: dict[str, Any] = field(default_factory=dict)
    why: str = ""
    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Option:
    """One file of the `xla` or `nccl` group."""

    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)
    rules: dict[str, Rule] = field(default_factory=dict)
    gpu_tuning: bool = True  # false drops the gpu group's flags and variables
    unroll: bool = False  # true unrolls the built-in model's layers where they fit
    overrides: dict[str, Any] = field(default_factory=dict)  # other config keys, in a preset
    format: int = 1
    tuned: dict[str, Any] = field(default_factory=dict)  # where `jaxrig tune` found it


@dataclass(frozen=True, kw_only=True)
class GpuConfig:
    name: str
    precision: str
    flash_attention: bool
    tuning_seq_len: int = 1024  # train.seq_len for a pretrained model
    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class XlaConfig:
    options: dict[str, Option]
    flags: dict[str, Any]
    layer_parameters: int | None

    def __post_init__(self) -> None:
        at_least(1, "xla", self, "layer_parameters")

    @property
    def unroll(self) -> bool:
        return any(option.unroll for option in self.options.values())


@dataclass(frozen=True, kw_only=True)
class NcclConfig:
    options: dict[str, Option]


@dataclass(frozen=True, kw_only=True)
class PrecisionConfig:
    name: str
    reduce: str
    matmul: str | None = None  # of the layers' matmuls, where it is not `name`
    flags: dict[str, Any] = field(default_factory=dict)  # the XLA flags that it needs

    def __post_init__(self) -> None:
        one_of("precision.name", self.name, *COMPUTE_PRECISIONS)
        one_of("precision.reduce", self.reduce, *COMPUTE_PRECISIONS)
        one_of("precision.matmul", self.matmuls, self.name, "fp8")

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
class ParallelConfig:
    fill: str
    dp: int | None
    fsdp: int | None
    tp: int | None
    pp: int | None
    microbatches: int | None
    cp: int | None = None

    def __post_init__(self) -> None:
        one_of("parallel.fill", self.fill, "auto", "hsdp", *AXES)
        at_least(1, "parallel", self, *AXES, "microbatches", "cp")


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    mode: str
    processes: int | None
    nodes: int | None
    node_rank: int | None
    coordinator: str | None
    scheduler: str
    restarts: int
    join_seconds: float
    stall_seconds: float
    exit_seconds: float
    stop_seconds: float
    host_seconds: float
    bind_cpus: bool
    compile_cache: bool
    output: str = "all"

    def __post_init__(self) -> None:
        one_of("launch.mode", self.mode, "auto", "per_gpu", "per_node")
        one_of("launch.output", self.output, "all", "first")
        one_of("launch.scheduler", self.scheduler, "auto", "none")
        at_least(1, "launch", self, "processes", "nodes", "join_seconds")
        at_most(MOST_DEVICES_PER_HOST, "launch", self, "processes")
        at_most(MOST_HOSTS, "launch", self, "nodes")
        at_least(3, "launch", self, "host_seconds")
        at_least(0, "launch", self, "node_rank", "restarts")
        at_least(0, "launch", self, "stall_seconds", "exit_seconds", "stop_seconds")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int
    batch_per_device: int
    seq_len: int
    seed: int
    learning_rate: float
    warmup_steps: int
    decay_steps: int | None
    weight_decay: float
    clip_norm: float
    eval_every: int | None = None
    eval_sequences: int = 64
    accumulate: int = 1
    global_batch: int | None = None
    epochs: float | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and not 0 < self.epochs <= _MOST_EPOCHS:
            raise UsageError(
                f"train.epochs is {self.epochs}", remedy="give a number above 0, such as 2 or 0.5"
            )
        at_least(1, "train", self, "steps", "batch_per_device", "seq_len", "decay_steps")
        at_least(0, "train", self, "eval_every")
        at_least(1, "train", self, "eval_sequences", "accumulate", "global_batch")
        at_least(0, "train", self, "seed", "learning_rate", "warmup_steps")
        at_least(0, "train", self, "weight_decay", "clip_norm")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: str | None
    synthetic: bool
    dtype: str
    tokenizer: str | None = None
    field: str | None = None
    validation: str | None = None
    held_out: float | None = None
    order: str | None = None
    loss: str | None = None
    chat_template: str | None = None
    isolate: bool | None = None
    conversations: bool = False
    split: str | None = None
    date: str | None = None
    most_left_out: float = 0.05

    @property
    def isolates(self) -> bool:
        return self.conversations if self.isolate is None else self.isolate

    @property
    def ordering(self) -> str:
        return self.order or "shuffled"

    def __post_init__(self) -> None:
        one_of("data.loss", self.loss or "all", "answers", "all")
        one_of("data.order", self.ordering, "shuffled", "strided")
        one_of("data.split", self.split or "content", "content", "end")
        at_least(0, "data", self, "most_left_out")
        at_most(1, "data", self, "most_left_out")
        try:
            if self.date is not None:
                date.fromisoformat(self.date)
        except ValueError:
            raise UsageError(
                f"data.date is {self.date!r}", remedy="write it as 2026-01-31"
            ) from None
        one_of("data.dtype", self.dtype, "auto", "uint8", "uint16", "uint32", "int32", "int64")
        if self.path is not None and self.synthetic:
            raise UsageError("data.path and data.synthetic are both set", remedy="keep one")
        if self.held_out is not None and not 0 <= self.held_out <= 0.5:
            raise UsageError(
                f"data.held_out is {self.held_out}", remedy="give a share from 0 to 0.5, as in 0.01"
            )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    dir: str | None
    every: int
    keep: int
    timeout_seconds: int = 1200
    save: bool | None = None

    def __post_init__(self) -> None:
        if self.save is False and self.dir is not None:
            raise UsageError(
                "checkpoint.dir is set, and checkpoint.save is false", remedy="keep one"
            )
        at_least(1, "checkpoint", self, "every", "keep", "timeout_seconds")
        at_most(_LONGEST_SAVE_SECONDS, "checkpoint", self, "timeout_seconds")
        refuse_url(self.dir or "", "checkpoint.dir")


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    dir: str | None = None
    dtype: str = "fp32"
    adapter: bool = False
    step: int | None = None

    def __post_init__(self) -> None:
        at_least(1, "export", self, "step")
        one_of("export.dtype", self.dtype, *COMPUTE_PRECISIONS)


@dataclass(frozen=True, kw_only=True)
class RewriteConfig:
    bf16: bool = False
    flash: bool = False
    data_parallel: bool = False
    min_flops: float = 1e8
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        at_least(0, "rewrite", self, "min_flops")

    @property
    def edits_loss(self) -> bool:
        return self.bf16 or self.flash


@dataclass(frozen=True, kw_only=True)
class TargetConfig:
    gpu: str | None
    count: int | None
    per_host: int
    function: str | None = None
    ceilings: str | None = None
    host_gib: float | None = None

    def __post_init__(self) -> None:
        at_least(1, "target", self, "count", "per_host")
        at_most(MOST_DEVICES, "target", self, "count")
        at_most(MOST_DEVICES_PER_HOST, "target", self, "per_host")
        at_least(0, "target", self, "host_gib")


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    trials: int
    steps: int
    warmup: int
    timeout_seconds: float
    confidence: float
    min_effect: float
    step_pattern: str | None
    loss_pattern: str | None
    ceilings: bool
    seconds: float | None = None
    compiles: int = 2

    def __post_init__(self) -> None:
        at_least(2, "bench", self, "trials")
        at_least(1, "bench", self, "steps", "timeout_seconds", "seconds", "compiles")
        at_least(0, "bench", self, "warmup", "min_effect")
        if not 0.5 <= self.confidence < 1:
            raise UsageError(
                f"bench.confidence is {self.confidence}", remedy="give a fraction such as 0.95"
            )


@dataclass(frozen=True, kw_only=True)
class TuneConfig:
    name: str
    seconds: float
    remat: bool
    layout: bool

    def __post_init__(self) -> None:
        at_least(1, "tune", self, "seconds")
        if not re.fullmatch(r"[A-Za-z]\w*", self.name, re.ASCII):
            raise UsageError(
                f"tune.name is {self.name!r}", remedy="use a letter, then letters, digits and _"
            )


@dataclass(frozen=True, kw_only=True)
class Config:
    gpu: GpuConfig
    xla: XlaConfig
    nccl: NcclConfig
    precision: PrecisionConfig
    model: ModelConfig
    parallel: ParallelConfig
    workload: dict[str, Any]
    launch: LaunchConfig
    train: TrainConfig
    data: DataConfig
    checkpoint: CheckpointConfig
    target: TargetConfig
    bench: BenchConfig
    tune: TuneConfig
    env: dict[str, Any]
    run_dir: str | None
    profile: bool
    export: ExportConfig = ExportConfig()
    rewrite: RewriteConfig = RewriteConfig()
    lora: LoraConfig = field(default_factory=LoraConfig)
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
