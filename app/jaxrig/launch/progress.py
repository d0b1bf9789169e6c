"""The launcher's view of a training run: metrics.jsonl, progress lines and the summary."""

import contextlib
import json
import math
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jaxrig.hardware import catalog
from jaxrig.job import files
from jaxrig.job.resolve import Job
from jaxrig.launch.supervisor import Outcome
from jaxrig.rewrite import record
from jaxrig.util import paths, units
from jaxrig.util.errors import say

FOLDER = "tensorboard"
SUMMARY_FORMAT = 1
_FLUSH_SECONDS = 5
_LINE_SECONDS = 2.0


class Events:
    """Written from the caller's thread: tensorboardX's queue blocks for ever on a full disk."""

    def __init__(self, run_dir: Path, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2, summary_pb2

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        (run_dir / FOLDER).mkdir(exist_ok=True)
        self._writer = EventsWriter(str(run_dir / FOLDER / "events"), f".{time.time_ns()}")
        # This makes TensorBoard forget the steps of an earlier start that will be run again.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(first_step, session_log=start)
        self._flushed = 0.0

    def _write(self, step: int, **content: object) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [self._summary.Value(tag=name, simple_value=x) for name, x in scalars.items()]
        self._write(step, summary=self._summary(value=values))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._writer.flush()
            self._flushed = time.monotonic()

    def close(self) -> None:
        self._writer.close()


def rates(job: Job, ready: dict[str, Any], seconds: float | None) -> dict[str, float | None]:
    tokens, flops = ready.get("tokens_per_step"), ready.get("flops_per_step")
    tflops = flops / seconds / job.shape.devices / 1e12 if flops and seconds else None
    key = catalog.identify(job.shape.gpu_name or "")
    peak = catalog.CATALOG[key].peak_tflops(job.config.precision.matmuls) if key else None
    return {
        "tokens_per_second": tokens / seconds if tokens and seconds else None,
        "tflops_per_device": tflops,
        "mfu": tflops / peak if tflops and peak else None,
    }


def _time_left(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _is_padded(job: Job) -> bool:
    return job.builtin and job.config.data.conversations


def describe_rates(job: Job, figures: dict[str, Any]) -> str:
    peak = f" of the {job.config.precision.matmuls} peak" if figures["mfu"] else ""
    padding = " (padding included)" if _is_padded(job) else ""
    return (
        f"{units.number(figures['tokens_per_second'])} tokens/s{padding}  "
        f"{units.number(figures['tflops_per_device'])} TFLOP/s per "
        f"{'GPU' if job.platform == 'gpu' else 'CPU device'}  MFU {units.percent(figures['mfu'])}"
        + peak
    )


class Progress:
    """Takes rank 0's events."""

    def __init__(self, job: Job, run_dir: Path) -> None:
        self.job, self.run_dir, self.metrics = job, run_dir, run_dir / "metrics.jsonl"
        self.ready: dict[str, Any] = {}
        self.first_loss: float | None = None
        self.loss: float | None = None
        self.shown = -math.inf
        self.val_losses: list[float] = []
        self._rewrite_lines: set[str] = set()
        self._board: Events | None = None
        self._steady_since: tuple[int, float] | None = None  # a step, and when it ended

    def __call__(self, rank: int, event: dict[str, Any]) -> None:
        if event["event"] == "flags":  # those that really took effect, a script's own included
            fields = {key: event[key] for key in ("XLA_FLAGS", "origins")}
            paths.write_json(self.run_dir / f"rank-{rank}.flags.json", fields)
        elif rank == 0 and event["event"] == "ready":
            self.ready = event
            say(f"compiled in {event['compile_seconds']:.1f} s")
        elif rank == 0 and event["event"] == "start":
            self._rewind(event["after"])
            self._close_board()
            if find_spec("tensorboardX"):  # a GPU host with no package index may lack it
                self._board = Events(self.run_dir, event["after"] + 1)
        elif rank == 0 and event["event"] == "rewrites":
            self._rewrites(event)
        elif event["event"] == "note":
            say(f"note: {event['text']}")
        elif event["event"] == "step":
            self._step(event)

    def _rewrites(self, event: dict[str, Any]) -> None:
        paths.write_json(files.path_for(self.run_dir, record.FILE), event["record"])
        if event["line"] not in self._rewrite_lines:
            self._rewrite_lines.add(event["line"])
            say(f"rewrite: {event['line']}")

    def _rewind(self, step: int) -> None:
        """Steps after the checkpoint will be run again, so their lines move out of the way."""
        self._steady_since = None
        if step:
            say(f"resuming after step {step} from {self.job.config.checkpoint.dir}")
        lines = self.metrics.read_text().splitlines(keepends=True) if self.metrics.exists() else []
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        if len(kept) < len(lines):
            with (self.run_dir / "metrics.replaced.jsonl").open("a") as replaced:
                replaced.writelines(lines[len(kept) :])
        paths.write_text(self.metrics, "".join(kept))

    def _step(self, event: dict[str, Any]) -> None:
        step, loss, metrics = event["step"], event["loss"], event.get("metrics", {})
        own = {"step": step, "loss": loss, "seconds": event["seconds"]}
        scalars = own | {name: value for name, value in metrics.items() if name not in own}
        with self.metrics.open("a") as file:
            file.write(paths.to_json(scalars, None) + "\n")
        if self._board:
            self._board.add(scalars.pop("step"), scalars)
        if self.first_loss is None:
            self.first_loss = loss
        self.loss = loss
        if "val_loss" in metrics:
            self.val_losses.append(metrics["val_loss"])
        if self._steady_since is None or not event["steady"]:
            self._steady_since = (step, event["time"])
        must_show = step == self.job.config.train.steps or "val_loss" in metrics
        if must_show or time.monotonic() - self.shown >= _LINE_SECONDS:
            self.shown = time.monotonic()
            say(self._line(event))

    def _line(self, event: dict[str, Any]) -> str:
        step, total, seconds = event["step"], self.job.config.train.steps, event["seconds"]
        parts = [f"step {step}/{total}", f"loss {event['loss']:.4f}"]
        if "val_loss" in event.get("metrics", {}):
            parts.append(f"val_loss {event['metrics']['val_loss']:.4f}")
        parts.append(units.seconds(seconds))
        if not event["steady"]:
            return "  ".join([*parts, "(warming up)"])
        parts.append(describe_rates(self.job, rates(self.job, self.ready, seconds)))
        assert self._steady_since is not None
        since_step, since_time = self._steady_since
        if since_step < step < total:  # by the clock, so that validation and saving count
            pace = (event["time"] - since_time) / (step - since_step)
            parts.append(f"{_time_left(pace * (total - step))} left")
        return "  ".join(parts)

    def _close_board(self) -> None:
        if self._board:
            with contextlib.suppress(OSError):  # metrics.jsonl has reported the full disk
                self._board.close()
        self._board = None

    def summary(self, outcome: Outcome, status: str, restarts: int) -> dict[str, Any]:
        self._close_board()
        results = [said["result"] for said in outcome.reports.values() if "result" in said]
        seconds = max((r["step_seconds"] for r in results if r["step_seconds"]), default=None)
        return {
            "format": SUMMARY_FORMAT,
            "status": status,
            "platform": self.job.platform,
            "gpu": self.job.shape.gpu_name,
            "processes": self.job.placement.processes,
            "devices": self.job.shape.devices,
            "parameters": self.ready.get("parameters"),
            "last_step": results[0]["last_step"] if results else None,
            "first_loss": self.first_loss,
            "last_loss": self.loss,
            "first_val_loss": self.val_losses[0] if self.val_losses else None,
            "last_val_loss": self.val_losses[-1] if self.val_losses else None,
            "step_seconds": seconds,
            **rates(self.job, self.ready, seconds),
            "tokens_include_padding": _is_padded(self.job),
            "mfu_peak": self.job.config.precision.matmuls,
            "compile_seconds": (results[0] if results else self.ready).get("compile_seconds"),
            "peak_bytes": max((result["peak_bytes"] for result in results), default=None),
            "wall_seconds": outcome.seconds,
            "restarts": restarts,
            "checkpoint_dir": None if self.job.script else self.job.config.checkpoint.dir,
            "error": outcome.failure.cause if outcome.failure else None,
        }
