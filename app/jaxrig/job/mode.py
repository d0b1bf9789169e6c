"""`launch.mode=auto`: one process for each GPU, or one for all. `run` and `plan` both ask here.

One process with the host's GPUs is what `python` gives, so it is right for any script. Ranks are
right only for a script that is written for them, and rank/first_step.py checks that guess.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxrig.config.schema import Config
from jaxrig.job import sources
from jaxrig.util.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Choice:
    mode: str = "per_gpu"  # or per_node
    automatic: bool = False  # the user has named no mode
    why: str = ""  # for a script's first line
    cpu_devices: int | None = None  # on the CPU, in place of the default of launch.processes


def _for_splitting(rewrite: str, config: Config, launchers: int) -> Choice:
    """It splits the batch within one process."""
    asked = config.launch.mode
    if launchers > 1:
        raise UsageError(
            f"rewrite={rewrite} runs a script as one process, "
            f"but this job has {launchers} hosts or tasks",
            remedy="use one task on one host, or leave it out and shard the batch in the script",
        )
    # A run's config file has every key, so only a typed mode is a wish.
    if "launch.mode" in config.typed and asked == "per_gpu":
        raise UsageError(
            f"rewrite={rewrite} runs a script as one process, "
            "but launch.mode=per_gpu starts one for each GPU",
            remedy="leave launch.mode out",
        )
    why = f"one process, for rewrite={rewrite}"
    return Choice(mode="per_node", automatic=asked == "auto", why=why)


def _by_source(script: tuple[str, ...], launchers: int, python_path: str, splits: bool) -> Choice:
    found = sources.search(script, python_path, strong=splits and launchers == 1)
    if found.sign:
        return Choice(automatic=True, why=f"one process per GPU, since {found.sign}")
    no_sign = "it shows no sign of ranks"
    if not found.whole:
        no_sign += " in as much of its source as is read"
    if launchers > 1:
        raise UsageError(
            f"the script would run as one process, since {no_sign} (jax.distributed, "
            f"jax.process_index, RANK), but this job has {launchers} hosts or tasks. Each might "
            "train its own copy, or on the same examples",
            remedy="start one task on one host, or split the data by jax.process_index(). If the "
            "script is right in ranks as it is, or copies are meant, add launch.mode=per_gpu",
        )
    why = f"one process as under python, since {no_sign}; launch.mode=per_gpu starts ranks"
    return Choice(mode="per_node", automatic=True, why=why, cpu_devices=1)


def choose(
    config: Config, script: tuple[str, ...], launchers: int, environ: Mapping[str, str]
) -> Choice:
    asked = config.launch.mode
    if script and (config.rewrite.fsdp or config.rewrite.data_parallel):
        return _for_splitting("fsdp" if config.rewrite.fsdp else "data_parallel", config, launchers)
    if asked != "auto":
        return Choice(mode=asked, why=f"launch.mode={asked}")
    if not script:
        return Choice(automatic=True)
    python_path = config.env.get("PYTHONPATH", environ.get("PYTHONPATH"))
    return _by_source(script, launchers, str(python_path or ""), config.rewrite.auto)
