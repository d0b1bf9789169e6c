"""The rewrites of one process, from JAX's import to the end. rank/ and plan/ start one."""

from collections.abc import Callable
from typing import Any

from jaxrig.rewrite.record import Entry, Record
from jaxrig.rewrite.settings import Settings

_NO_GRADIENT = "no function went through jax.grad, jax.value_and_grad or jax.vjp"


class Rewrites:
    def __init__(
        self, settings: Settings, on_change: Callable[[str, dict[str, Any]], None] = lambda *_: None
    ) -> None:
        """JAX must be imported, and the script must not have taken its names from it yet."""
        self.settings, self.record = settings, Record(on_change)
        self._rewriter = None
        if settings.edits_loss and not settings.obstacle:
            from jaxrig.rewrite import passes

            self._rewriter = passes.Rewriter(settings, self.record)
            self._rewriter.install()
        self._splitter = None
        if settings.data_parallel:
            from jaxrig.rewrite import data_parallel

            self._splitter = data_parallel.Splitter(self.record)
            self._splitter.install()

    def finish(self) -> dict[str, Any]:
        """The whole record, which says so too if nothing came to be rewritten."""
        if self.settings.edits_loss and not (self._rewriter and self._rewriter.has_seen_one):
            reason = self.settings.obstacle or _NO_GRADIENT
            entry = Entry(rewrite=self.settings.first, operation="function", reason=reason)
            self.record.add("", [entry])
        if self._splitter:
            self._splitter.finish()
        return self.record.to_json()
