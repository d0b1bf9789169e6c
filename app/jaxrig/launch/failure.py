"""Why a job ended badly, and what is likely to help.

CUDA, NCCL and XLA report through text alone, so the remedies go by their words. Nothing here
reads a message of jaxrig's own.
"""

import re
import signal
from dataclasses import dataclass

from jaxrig.hardware import cuda
from jaxrig.rank.channel import FailureKind

_SHARED_MEMORY = "/dev/shm is probably too small: give the container 1 GB or more (--shm-size)"
_LOWER_FRACTION = (
    "ran out of the GPU memory that JAX's pool leaves free: lower "
    "++env.XLA_CLIENT_MEM_FRACTION, by 0.05 at a time"
)
_OWN_LIBRARIES = (
    "take other CUDA libraries off LD_LIBRARY_PATH, and install jax[cuda12] or jax[cuda13] again"
)
CUDNN_REMEDY = (
    f"cuDNN failed: {_OWN_LIBRARIES}, or do without it (for the built-in model, "
    "model.attention=xla)"
)
_OUT_OF_MEMORY = r"(?:[Oo]ut of memory|OUT_OF_MEMORY)"
_GRAPH = r"(?i:(?:CUDA|GPU|instantiate) ?graph|cuGraph|command buffer)"
# The first that matches wins, so a special cause stands before the general one that it brings on.
_REMEDIES = {
    r"CUDA_ERROR_SYSTEM_NOT_READY|system not yet initialized|(?i:error|failure):? 802\b": (
        f"CUDA error 802: {cuda.NO_FABRIC_MANAGER}"
    ),
    r"COMPAT_NOT_SUPPORTED_ON_DEVICE|forward compatibility was attempted"
    r"|(?i:error|failure):? 804\b": f"CUDA error 804: {cuda.NO_FORWARD_COMPATIBILITY}",
    r"ibv_reg_(?:dmabuf_)?mr\w* failed": (
        "InfiniBand could not pin memory: lift the limit (ulimit -l unlimited; in Docker, --ulimit "
        "memlock=-1). If it is lifted, load nvidia-peermem on the host"
    ),
    r"\bIMEX\b|nvidia-(?:caps-)?imex|MNNVL.*not (?:working|supported)": (
        "NVLink between hosts needs IMEX: start nvidia-imex, and give the job a channel of "
        "/dev/nvidia-caps-imex-channels. ++env.NCCL_MNNVL_ENABLE=0 uses the network instead"
    ),
    r"/dev/shm|[Ss]hared memory segment": _SHARED_MEMORY,
    rf"(?:NCCL|nccl).*{_OUT_OF_MEMORY}|Failed to CUDA calloc": f"NCCL {_LOWER_FRACTION}",
    rf"{_GRAPH}.*{_OUT_OF_MEMORY}|{_OUT_OF_MEMORY}.*{_GRAPH}": (
        f"a CUDA graph {_LOWER_FRACTION}, or do without graphs: "
        "++xla.flags.xla_gpu_enable_command_buffer="
    ),
    rf"Failed to load in-memory CUBIN.*{_OUT_OF_MEMORY}": f"loading a kernel {_LOWER_FRACTION}",
    r"sharding passed to deserialization should be specified": (
        "the checkpoint may be of other devices: give Orbax the initial state as the target"
    ),
    r"No space left on device|Disk quota exceeded": (
        "free space, or set run_dir or checkpoint.dir to another disk"
    ),
    rf"RESOURCE_EXHAUSTED|{_OUT_OF_MEMORY}": (
        "out of memory: lower train.batch_per_device, use model.remat=full, parallel=fsdp or "
        "lora.rank=16; for a script, rewrite=auto or a smaller batch; or raise "
        "++env.XLA_CLIENT_MEM_FRACTION (`jaxrig plan` shows what fits)"
    ),
    r"DNN library initialization failed|Failed to initialize DNN|dnn_support != nullptr"
    r"|CUDNN_STATUS_(?:NOT_INIT|ALLOC|SUBLIBRARY)": (
        "cuDNN did not start. It may have found no free memory (end other processes, or lower "
        f"++env.XLA_CLIENT_MEM_FRACTION), or be the wrong one: {_OWN_LIBRARIES}"
    ),
    r"CUDNN_STATUS_|cudnn_frontend|No (?:valid )?(?:execution plans|engine configs)": CUDNN_REMEDY,
    r"Unable to initialize backend '(?:cuda|gpu)'": (
        f"JAX's CUDA plugin did not load, and the rank's log says why: {_OWN_LIBRARIES}"
    ),
    r"NCCL (operation|WARN|error)|nccl\w+Error": (
        "NCCL failed: run `jaxrig doctor`, then try nccl=no_p2p; ++env.NCCL_DEBUG=INFO tells more"
    ),
}
_REMEDIES_BY_CODE = {
    128 + signal.SIGBUS: _SHARED_MEMORY,
    128 + signal.SIGKILL: (
        "if nobody killed it, the host ran out of memory: see dmesg and its limits"
    ),
}
_ONE_PROCESS = (
    r"addressable|process local|but only \d+ XLA devices|same on each process"
    r"|must equal the product of mesh_shape|Multiprocess computations|multi-?process"
    r" (?:JAX|settings?)"
)
_ABOUT_DEVICES = r"(?i)device|mesh|shard|pmap"
_ONE_PROCESS_REMEDY = (
    "the script seems written for one process with all devices: run it with launch.mode=per_node"
)
_MAYBE_ONE_PROCESS_REMEDY = (
    "each rank is a process with one device of its own. If the script expects one process with "
    "all devices, run it with launch.mode=per_node"
)


@dataclass(frozen=True, kw_only=True)
class Failure:
    code: int
    cause: str  # for people: what happened, and where the log is
    details: str = ""  # a traceback, or the end of the log
    time: float = 0.0  # 0 for what cannot be the echo of another rank's failure
    retry: bool = True
    kind: FailureKind = "raised"
    rank: int | None = None
    brief: str = ""  # one line with the rank's own reason, and no path
    remedy: str | None = None  # the rank's own
    output: str = ""  # the end of the log, where `details` is something else
    shown: bool = False  # whether `details` has been on this launcher's terminal

    @property
    def line(self) -> str:
        """The failure in one line, for a table."""
        return self.brief or self.cause


def remedy(failure: Failure, script_per_gpu: bool) -> str | None:
    if failure.kind in ("fatal", "refused") or failure.remedy:
        return failure.remedy
    text = f"{failure.line}\n{failure.details}"
    advice = known_remedy(text)
    if advice and failure.output and re.search("NCCL|nccl", text):
        # NCCL's error says only "unhandled system error". It has logged the reason before.
        warnings = [line for line in failure.output.splitlines() if "NCCL WARN" in line]
        advice = known_remedy("\n".join([text, *warnings]))
    if script_per_gpu and re.search(_ONE_PROCESS, text):
        return _ONE_PROCESS_REMEDY
    if not advice and script_per_gpu and failure.kind in ("raised", "exited"):
        without_paths = re.sub(r'(?m)^\s*File ".*$', "", failure.details)
        if re.search(_ABOUT_DEVICES, without_paths):
            return _MAYBE_ONE_PROCESS_REMEDY
    return advice or _REMEDIES_BY_CODE.get(failure.code)


def known_remedy(text: str) -> str | None:
    return next((advice for sign, advice in _REMEDIES.items() if re.search(sign, text)), None)


def report(failure: Failure, script_per_gpu: bool) -> str:
    lines = [f"error: {failure.cause}"]
    if not failure.shown:
        lines.append(failure.details.rstrip())
    advice = remedy(failure, script_per_gpu)
    if advice and failure.kind != "refused":  # whose details end with it
        lines.append(f"remedy: {advice}")
    return "\n".join(filter(None, lines))
