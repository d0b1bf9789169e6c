"""The search of `jaxrig tune`: screen by compiling, race by measuring, confirm on fresh trials."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxrig.bench import results, statistics
from jaxrig.bench.statistics import Schedule
from jaxrig.bench.trials import Entrant, Rounds, identity
from jaxrig.cluster.peers import Peers
from jaxrig.plan import planner
from jaxrig.report.bench import BenchResult
from jaxrig.util.errors import say

NOT_TRIED = "not tried within tune.seconds"
_SCREEN_SHARE = 1 / 3  # of the budget
_SCREEN_BATCH = 4
_HOPELESS = 1.1  # after one round, an arm this much slower than the best is out
_FEWEST_ROUNDS = 3  # to confirm with


@dataclass
class Search:
    entrants: Sequence[Entrant]  # the default first
    folder: Path
    seconds: float
    peers: Peers
    started: float = field(default_factory=time.monotonic)
    fates: dict[str, str] = field(default_factory=dict)  # why each loser is out

    def left(self) -> float:
        """By launcher 0's clock, so that all launchers decide alike."""
        return self.peers.first(self.seconds - (time.monotonic() - self.started))

    def _drop(self, entrant: Entrant, fate: str) -> None:
        self.fates[entrant.arm.name] = fate
        if self.peers.index == 0:
            say(f"dropped {entrant.arm.name}: {fate}")

    def _racing(self) -> list[Entrant]:
        return [entrant for entrant in self.entrants if entrant.arm.name not in self.fates]

    def screen(self) -> None:
        """Drop what equals an earlier arm or does not fit, at less than the cost of a trial."""
        seen: dict[str, str] = {}
        for entrant in self.entrants:
            if (twin := seen.setdefault(identity(entrant), entrant.arm.name)) != entrant.arm.name:
                self._drop(entrant, f"the same settings as {twin}")
        job, racing = self.entrants[0].job, self._racing()
        flag_sets = {str(entrant.job.environment.flag_values) for entrant in racing}
        if job.script or (job.gpu is None and (job.platform == "gpu" or len(flag_sets) == 1)):
            return
        for start in range(0, len(racing), _SCREEN_BATCH):
            if self.left() < (1 - _SCREEN_SHARE) * self.seconds:
                break
            batch = racing[start : start + _SCREEN_BATCH]
            targets = [(entrant.arm.name, entrant.job) for entrant in batch]
            plans = self.peers.first(
                planner.plan_all(targets, None) if self.peers.index == 0 else None
            )
            for entrant, plan in zip(batch, plans, strict=True):
                # Without a GPU a compile can fail, or lack flash attention, where a run would not.
                if plan["error"] or plan["degraded"]:
                    continue
                twin = seen.setdefault(identity(entrant, plan["fingerprint"]), entrant.arm.name)
                if entrant is not self.entrants[0] and plan["fits"] is False:
                    self._drop(entrant, "it does not fit in memory")
                elif twin != entrant.arm.name:
                    self._drop(entrant, f"the same program as {twin}")

    def race(self) -> Entrant | None:
        """Successive halving. It stops in time to leave room for the confirmation."""
        entrants = self._racing()
        bench = entrants[0].job.config.bench
        # The race only picks a candidate, so it can afford the luck of few compiles.
        few_compiles = Schedule(bench, len(entrants) - 1, autotuned=False)
        rounds = Rounds(entrants, self.folder / "race", few_compiles)
        alive = list(range(1, len(entrants)))

        def cost(index: int) -> float:
            return statistics.typical(results.costs(rounds.trials[index]))

        def has_time() -> bool:
            reserve = min(2 * bench.trials * rounds.trial_wall_seconds(), self.seconds / 2)
            return self.left() > reserve + rounds.trial_wall_seconds()

        while len(alive) > 1 and has_time() and not rounds.failed(0):
            order = rounds.order([0, *alive])
            # If time runs out in the first round, the most promising have had their turn.
            for index in sorted(order) if rounds.number == 1 else order:
                if has_time():
                    rounds.run(index)
            for index in alive:
                own = (entrants[index], rounds.trials[index])
                if objection := results.objection((entrants[0], rounds.trials[0]), own):
                    self._drop(entrants[index], ": ".join(objection))
                elif not rounds.trials[index]:
                    self._drop(entrants[index], NOT_TRIED)
            alive = sorted((i for i in alive if entrants[i].arm.name not in self.fates), key=cost)
            kept = alive[: math.ceil(len(alive) / 2)]
            if rounds.number == 1:
                kept = [index for index in alive if cost(index) <= _HOPELESS * cost(alive[0])]
            for index in alive[len(kept) :]:
                self._drop(entrants[index], f"behind the best after round {rounds.number}")
            alive = kept
        rounds.discard_programs()
        for index in alive[1:]:
            self._drop(entrants[index], "not the best when the race ended")
        return entrants[alive[0]] if alive else None

    def confirm(self, candidate: Entrant) -> BenchResult | None:
        """The best of many was partly lucky, so only trials that did not choose it count."""
        pair = [self.entrants[0], candidate]
        rounds = Rounds(pair, self.folder / "confirm")
        trials, failed = candidate.job.config.bench.trials, False
        while rounds.number < trials and not failed:
            if self.left() < 2 * rounds.trial_wall_seconds():
                break
            for index in rounds.order([0, 1]):
                rounds.run(index)
            failed = rounds.failed(0) or rounds.failed(1)
        rounds.discard_programs()
        enough = failed or rounds.number >= min(_FEWEST_ROUNDS, trials)
        return results.bench(pair, rounds.trials, {}) if enough else None
