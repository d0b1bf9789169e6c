"""Search for settings, by measuring or by estimate, and write the winner as a Hydra option.

A measured search screens by compiling, races by measuring, and confirms on fresh trials.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from jaxrig.bench import folders, results, statistics
from jaxrig.bench.statistics import Schedule
from jaxrig.bench.trials import Entrant, Rounds, enter, identity, warn_of
from jaxrig.cluster.peers import Peers
from jaxrig.config import arms, presets
from jaxrig.config import overrides as words
from jaxrig.config.arms import Arm
from jaxrig.config.overrides import Overrides
from jaxrig.hardware import cuda
from jaxrig.job import record
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site
from jaxrig.launch import terminal
from jaxrig.launch.launcher import shared_run_dir
from jaxrig.plan import planner
from jaxrig.plan.result import Plan
from jaxrig.report.bench import BenchResult, TuneResult, measured_on
from jaxrig.report.plan import PLAN_NOTICE
from jaxrig.util import paths
from jaxrig.util.errors import UsageError, say
from jaxrig.util.versions import versions

NOT_TRIED = "not tried within tune.seconds"
_SCREEN_SHARE = 1 / 3  # of the budget
_SCREEN_BATCH = 4
_HOPELESS = 1.1  # after one round, an arm this much slower than the best is out
_FEWEST_ROUNDS = 3  # to confirm with
TUNE_FORMAT = 1
T = TypeVar("T")
_NO_PRESET = "No preset was written."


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


def _candidates(
    overrides: Overrides, stage: Job, resolve: Callable[[Arm], T]
) -> tuple[list[T], dict[str, str]]:
    """The default and its rivals. A packaged rival that does not suit this job is left out."""
    config = stage.config
    known = stage.facts | {"tune_remat": config.tune.remat, "tune_layout": config.tune.layout}
    chosen, left_out = arms.for_tune(overrides, known)
    resolved = [resolve(chosen[0])]
    for arm in chosen[1:]:
        try:
            resolved.append(resolve(arm))
        except UsageError as error:
            if words.swept(overrides):
                raise
            left_out[arm.name] = error.cause
    return resolved, left_out


def _write(path: Path, arm: Arm, default: Arm, winner: Job, how: dict[str, Any]) -> None:
    """The preset holds all of the winner's flags, so a later default cannot change it."""
    in_environment = (words.FLAG_PREFIX, words.ENV_PREFIX)
    changed = [override for override in arm.overrides if override not in default.overrides]
    others = [o for o in changed if o.key != "xla" and not o.key.startswith(in_environment)]
    tuned = presets.tuned_for(winner.config, winner.shape, winner.description.name)
    earlier = presets.write(
        path,
        unroll=winner.config.xla.unroll,
        tuned=tuned | how | {"winner": arm.name, "date": time.strftime("%Y-%m-%d")},
        **winner.environment.for_preset(),
        overrides=presets.overrides_section(others),
    )
    if earlier:
        say(f"the earlier {path.name} is kept as {earlier}")


def _no_winner(
    method: Literal["measured", "estimated"], notice: str, dropped: dict[str, str], arms: list[Any]
) -> TuneResult:
    return {
        "format": TUNE_FORMAT,
        "versions": versions(),
        "method": method,
        "winner": None,
        "speedup": None,
        "preset": None,
        "conclusion": f"Nothing beats the default. {_NO_PRESET}",
        "notice": notice,
        "arms": arms,
        "dropped": dropped,
    }


def _crown(result: TuneResult, name: str, speedup: float | None, path: Path) -> None:
    result["winner"], result["speedup"], result["preset"] = name, speedup, str(path)
    feat = f"beats the default by {speedup:.3f}x" if speedup else "fits, and the default does not"
    result["conclusion"] = f"{name} {feat}. Wrote {path}; use it with xla={path.stem}"


def _save(folder: Path, result: TuneResult) -> None:
    paths.write_json(folder / "tune.json", result)
    say(f"results: {folder}")


def estimated_costs(plans: Sequence[Plan]) -> list[float]:
    """Seconds per token, and infinity for a plan that does not fit or cannot be ranked.

    A plan with kernels whose work is not counted has only a lower bound. Bounds are compared only
    with each other, and only where every plan leaves out the same kernels.
    """
    fitting = [plan for plan in plans if plan["fits"]]
    by_bounds = len({str(plan.get("uncounted")) for plan in fitting}) == 1

    def cost(plan: Plan) -> float:
        if not plan["fits"]:
            return math.inf
        seconds = plan["step_seconds"]
        if seconds is None and by_bounds and (bounds := plan["step_seconds_range"]):
            seconds = bounds[0]
        return seconds / (plan["tokens_per_step"] or 1) if seconds else math.inf

    return [cost(plan) for plan in plans]


def by_estimate(overrides: Overrides, script: tuple[str, ...]) -> TuneResult:
    environ, started = dict(os.environ), time.monotonic()
    stage = planner.job_of(Arm("", words.grid(overrides)[0]), environ, script)
    pairs, left_out = _candidates(
        overrides, stage, lambda arm: (arm, planner.job_of(arm, environ, script))
    )
    cuda.require_build("compiling for a GPU")
    config = stage.config
    path = presets.path_for(config.tune.name)
    folder = paths.writable_dir(config.run_dir or paths.new_run_dir("tune"), "run_dir")
    folders.refuse_others(folder, "tune.json", ["arm-*.hlo", "arm-*.log"])
    plans = planner.plan_all(
        [(arm.name, job) for arm, job in pairs], folder, started + config.tune.seconds
    )
    left_out |= {arm.name: NOT_TRIED for arm, _ in pairs[len(plans) :]}

    if all(plan["remedy"] for plan in plans):  # the fault is the script's, in every arm
        cause, log = plans[0]["error"] or "", str(folder / "arm-0.log")
        raise UsageError(cause, remedy=plans[0]["remedy"], log=log)
    costs = estimated_costs(plans)
    ranking = sorted(range(len(plans)), key=costs.__getitem__)
    ranked = [{k: v for k, v in plans[index].items() if k != "timelines"} for index in ranking]
    result = _no_winner("estimated", PLAN_NOTICE, left_out, ranked)
    default, best = plans[0], ranking[0]
    if default["error"]:
        result["conclusion"] = f"The default cannot be planned: {default['error']}. {_NO_PRESET}"
    elif not any(plan["fits"] for plan in plans):
        result["conclusion"] = f"No candidate fits; see `jaxrig plan`. {_NO_PRESET}"
    elif costs[best] == math.inf or (default["fits"] and default["step_seconds"] is None):
        result["conclusion"] = (
            "The step has kernels whose work cannot be counted, so the order is by lower bounds "
            f"at best, and a speedup cannot be estimated. {_NO_PRESET}"
        )
    elif costs[0] > costs[best] * (1 + config.bench.min_effect):
        arm, target = pairs[best]
        speedup = costs[0] / costs[best] if default["fits"] else None
        how = {"method": "estimated, not measured", "speedup": speedup and round(speedup, 4)}
        _write(path, arm, pairs[0][0], target, how)
        _crown(result, arm.name, speedup, path)
        result["conclusion"] = f"By the estimate, {result['conclusion']}"
    else:
        result["conclusion"] = f"By the estimate, nothing beats the default. {_NO_PRESET}"
    _save(folder, result)
    return result


def by_measuring(site: Site, overrides: Overrides, script: tuple[str, ...]) -> TuneResult:
    started = time.monotonic()
    stage = enter(site, Arm("", site.overrides), script).job
    entrants, left_out = _candidates(overrides, stage, lambda arm: enter(site, arm, script))
    path, folder = presets.path_for(stage.config.tune.name), shared_run_dir(site, "tune")
    if any((folder / part).exists() for part in ("race", "confirm")):
        raise UsageError(
            f"{folder} holds an earlier search", remedy="set run_dir to another folder"
        )
    folders.refuse_others(folder, "tune.json", [])
    if site.leads:
        warn_of(entrants)
        say(record.headline(site, stage))
        say(f"{len(entrants) - 1} candidates, {stage.config.tune.seconds:g} s")
    search = Search(entrants, folder, stage.config.tune.seconds, site.peers, started)
    with terminal.unblocked():
        search.screen()
        candidate = search.race()
        confirmed = search.confirm(candidate) if candidate else None

    hardware = record.hardware(site, stage)
    pair = confirmed["arms"] if confirmed else []
    notice = measured_on({"hardware": hardware})
    result = _no_winner("measured", notice, left_out | search.fates, pair)
    result["hardware"] = hardware
    out_of_time = not confirmed if candidate else NOT_TRIED in search.fates.values()
    if pair and pair[0]["verdict"] == "failed":
        result["conclusion"] = f"The default failed: {pair[0]['cause']}"
    elif out_of_time:
        result["conclusion"] = (
            "The time ran out before a result could be confirmed: raise tune.seconds."
        )
    elif candidate and pair[1]["verdict"] == "faster":
        speedup = pair[1]["speedup"] or 1.0
        how = {"method": f"measured on {stage.platform.upper()}", "speedup": round(speedup, 4)}
        if site.leads:
            how |= {"driver": site.inventory.driver}
            _write(path, candidate.arm, entrants[0].arm, candidate.job, how)
        _crown(result, candidate.arm.name, speedup, path)
    if site.leads:
        _save(folder, result)
    return result
