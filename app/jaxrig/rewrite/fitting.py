"""Make a step fit: split it, donate its state, and recompute as little as the compiler allows.

The step is compiled before its first call. If its peak is too high, it is traced again with more
recomputed. The program that fits is the one that runs, so a step that fits at once compiles once.
Under `auto`, a step that is faster with whole weights is first tried with those.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxrig.hooks import dispatch, steps
from jaxrig.hooks.dispatch import Call
from jaxrig.rewrite import batch, options, peaks, remat
from jaxrig.rewrite.fsdp import Sharder
from jaxrig.rewrite.record import Record
from jaxrig.rewrite.settings import Settings
from jaxrig.util import units

_COPIES_OF_STATE = 2  # the old and the new, or the split and the whole


def _compiled_parts(call: Call) -> dict[str, int] | None:
    return peaks.parts(call.lower().compile())


def _pool_bytes() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


@dataclass(frozen=True, kw_only=True)
class Gauge:
    """Of the devices at hand, unless a plan gives one for its own."""

    parts: Callable[[Call], dict[str, int] | None] = _compiled_parts
    pool_bytes: Callable[[], int | None] = _pool_bytes  # None on the CPU


def _donating(call: Call) -> Call:
    """Floats that come back in their shape. A script often uses a key or a counter again."""
    jaxpr = call.jaxpr
    others = {*batch.not_state(jaxpr), *batch.axes(jaxpr, call.arguments)}
    donated = tuple(
        own or (index not in others and aval.ndim > 0 and jnp.issubdtype(aval.dtype, jnp.floating))
        for index, (own, aval) in enumerate(
            zip(call.parameters["donated_invars"], jaxpr.in_avals, strict=True)
        )
    )
    return call._replace(parameters=call.parameters | {"donated_invars": donated})


class Fitter:
    def __init__(
        self,
        settings: Settings,
        record: Record,
        recompute: Callable[[str], None],
        sharder: Sharder | None = None,
        gauge: Gauge | None = None,
    ) -> None:
        """`recompute` gets a key of `remat.POLICIES`, for all that is traced from then on."""
        self._settings, self._record, self._recompute = settings, record, recompute
        self._sharder, self._gauge = sharder, gauge or Gauge()
        self._untried = list(remat.POLICIES)
        self._settled: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_seen_one = False
        self._tries_whole = False

    def _note(self, name: str, detail: str = "", reason: str | None = None) -> None:
        self._record.add_whole("remat", name, detail, reason)

    def _ways_out(self, parts: dict[str, int]) -> str:
        ways = [
            "a smaller batch",
            "more GPUs" if self._settings.fsdp else "rewrite=auto on more GPUs",
        ]
        twice = min(parts["arguments"], parts["results"])
        if not self._settings.donate and twice > (1 - peaks.NEAR_LIMIT) * sum(parts.values()):
            ways.insert(0, f"rewrite.donate=true, which saves up to {units.size(twice)}")
        return ", or ".join(ways)

    def _limit(self) -> int | None:
        return self._settings.peak_bytes or self._gauge.pool_bytes()

    def _starts_with_whole(self, sharder: Sharder, call: Call) -> bool:
        may = self._settings.may_replicate and sharder.splits_state
        state, limit = sharder.gathered_again(call) if may else 0, self._limit()
        if not state or (limit and _COPIES_OF_STATE * state > peaks.NEAR_LIMIT * limit):
            return False
        sharder.splits_state, self._tries_whole = False, True
        return True

    def _verdict(self, call: Call) -> dict[str, str] | None:
        """A note on the step. None if it does not fit, and is to be tried in another way."""
        name, limit = call.parameters["name"], self._limit()
        parts = self._gauge.parts(call) if limit else None
        if not limit or not parts:
            why = "its memory has no known limit; rewrite.peak_gib sets one"
            return {"reason": f"nothing is recomputed in {name}: {why}"}
        # Ranks must decide alike, and each may hold other arrays.
        besides = max(0, peaks.held_bytes() - parts["arguments"]) if jax.process_count() == 1 else 0
        needed = sum(parts.values()) + besides
        if needed > peaks.NEAR_LIMIT * limit:
            if self._sharder and self._tries_whole:
                self._sharder.splits_state, self._tries_whole = True, False
                return None
            if self._untried:
                self._recompute(self._untried.pop(0))
                return None
        detail = f"{name} needs {units.size(needed)} of each device's {units.size(limit)}"
        if needed > limit:
            detail += f", {units.size(needed - limit)} too much: try {self._ways_out(parts)}"
        elif len(self._untried) == len(remat.POLICIES):
            detail += ", with nothing recomputed"
        return {"detail": detail}

    def _adjust(self, call: Call) -> Call | None:
        traced, name, is_first = call.jaxpr, call.parameters["name"], not self._has_seen_one
        self._has_seen_one = True
        if self._settings.donate:
            call = _donating(call)
        if self._sharder:
            if self._sharder.withdraws(call):
                return None
            if is_first and self._starts_with_whole(self._sharder, call):
                return None
            call = self._sharder.step(call)
        if self._settings.fp8_flags and options.has_fp8(traced):
            flags = options.merged(call, dict(self._settings.fp8_flags))
            call = call._replace(parameters=call.parameters | {"compiler_options_kvs": flags})
        is_open = self._settings.remat and traced not in self._settled
        verdict = self._verdict(call) if is_open else {}
        if verdict is None:
            return None
        self._settled.add(traced)
        if self._sharder:
            self._sharder.tell(name)
        if verdict:
            self._note(name, **verdict)
        return call

    def install(self) -> steps.Undo:
        """Before the Rewriter, which then measures the step as it is split here."""
        undos = [
            dispatch.on_step(self._adjust),
            *(self._sharder.install() if self._sharder else ()),
        ]

        def undo() -> None:
            for each in undos:
                each()

        return undo

    def finish(self) -> None:
        if self._sharder:
            self._sharder.finish()
        if self._settings.remat and not self._has_seen_one:
            self._note("", reason=f"nothing is recomputed: {batch.NO_STEP}")
