"""What the advice of `plan` and `explain` says of `rewrite=`. Needs no JAX."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrig.rewrite import record

_DOES = {"bf16": "runs them in bf16", "flash": "gives it to cuDNN"}
_MOST_REASONS = 3


@dataclass(frozen=True, kw_only=True)
class Rewriting:
    """Of a program that `rewrite=` can serve."""

    bf16: bool = False
    flash: bool = False
    left: Sequence[Mapping[str, Any]] = ()  # as in rewrites.json

    def remedy(self, rewrite: str, by_hand: str) -> str:
        """For a fault that `rewrite`, which is bf16 or flash, is there to mend."""
        if not getattr(self, rewrite):
            return f"rewrite=fast, which {_DOES[rewrite]} with no edit; or {by_hand}"
        return (
            f"rewrite={rewrite} is on, and {self._what_it_left(rewrite)}. For the rest: {by_hand}"
        )

    def _what_it_left(self, rewrite: str) -> str:
        counts: Counter[str] = Counter()
        sources: dict[str, str | None] = {}
        for row in self.left:
            if row["operation"] == "function":
                return f"left a whole function: {row['reason']}"
            if row["rewrite"] == rewrite and row["reason"] != record.NOT_FP32:
                counts[row["reason"]] += row["count"]
                sources.setdefault(row["reason"], row["source"])
        if not counts:
            return "found no more in the function that is differentiated"
        parts = []
        for reason, count in counts.most_common(_MOST_REASONS):
            place = f" at {sources[reason]}" if sources[reason] else ""
            parts.append(f"{count} ({reason}{place})")
        return f"left {', '.join(parts)}"
