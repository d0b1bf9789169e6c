"""The result of a comparison, from its trials."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from jaxrig.bench import losses, statistics
from jaxrig.bench.statistics import Comparison
from jaxrig.bench.trials import Entrant, Trial, schedule_of
from jaxrig.config import layout, secrets
from jaxrig.config.overrides import command_line, without_baked
from jaxrig.job import record
from jaxrig.report.bench import ArmResult, BenchResult, Verdict
from jaxrig.util.versions import versions

BENCH_FORMAT = 1
_MOST_ROUNDING_ERROR = 0.1  # ordinary models stay under 0.02, and spoilt ones are over 0.12
_NOT_FOR_A_RUN = ("bench.", "tune.", "run_dir", "profile")
_TIMED_BY = {
    "steps": "the mean step of its slowest rank, after compile and warm-up",
    "printed": "the mean step time that the script printed, after warm-up",
    "wall": "its wall time, start-up included, as the script printed no step time "
    "(see bench.step_pattern)",
}
Entry = tuple[Entrant, Sequence[Trial]]


def _model(entrant: Entrant) -> object:
    config = entrant.job.config
    # A workload that names no identity may still read its sizes from the model's keys.
    sizes = entrant.job.description.identity or config.model
    return sizes, config.model.pretrained, config.lora.base or "bf16", config.workload


def _computation(entrant: Entrant) -> object:
    """Arms that differ in this are meant to have different losses."""
    job, train = entrant.job, entrant.job.config.train
    if job.script:  # it reads no config, but may size its batch by its devices
        return job.shape.devices
    rows = layout.microbatch_rows(job.config) * train.accumulate
    in_one_piece = replace(train, batch_per_device=rows, accumulate=1, global_batch=None)
    # A trial has its own number of steps, and no validation.
    recipe = replace(in_one_piece, steps=1, epochs=None, eval_every=None, eval_sequences=1)
    return _model(entrant), job.config.data, recipe


def _same_computation(control: Entry, arm: Entry) -> bool:
    """A user's workload may size its batch in its own way, which only its trials tell."""
    tokens = {trial.tokens_per_step for trial in (*control[1], *arm[1]) if not trial.cause}
    return len(tokens) == 1 and _computation(control[0]) == _computation(arm[0])


def costs(trials: Sequence[Trial]) -> list[float]:
    """Seconds per token where tokens are known, so that arms with other batches compare."""
    return [t.step_seconds / (t.tokens_per_step or 1) for t in trials if t.step_seconds]


def _tolerance(entrant: Entrant) -> float:
    config = entrant.job.config
    precisions = [config.precision.matmuls, config.precision.reduce]
    if config.rewrite.edits_loss:
        precisions.append("fp8" if config.rewrite.fp8 else "bf16")
    return max(losses.LOSS_TOLERANCE[entrant.job.platform, each] for each in precisions)


def _check_losses(control: Entry, arm: Entry) -> losses.Check:
    expected = [trial.curve for trial in control[1] if not trial.cause]
    got = [trial.curve for trial in arm[1] if not trial.cause]
    if arm[0] is control[0]:
        return losses.Check(compared=any(curve.losses for curve in got))
    if not got or not _same_computation(control, arm):
        return losses.Check(losses.not_finite(expected, got))
    return losses.check(expected, got, max(_tolerance(control[0]), _tolerance(arm[0])))


def objection(control: Entry, arm: Entry) -> tuple[Verdict, str] | None:
    """`failed` or `wrong`, with the cause, if the arm's speed does not count."""
    if cause := next((trial.cause for trial in arm[1] if trial.cause), None):
        return "failed", cause
    good = [trial for trial in control[1] if not trial.cause]
    if good and any(trial.timed_by != good[0].timed_by for trial in arm[1]):
        return "failed", "only some of the trials printed a step time"
    if good and any(trial.form != good[0].form for trial in arm[1]):
        return "failed", "the trials printed their times in different ways; set bench.step_pattern"
    worst = max((trial.rounding_error or 0.0 for trial in arm[1]), default=0.0)
    if worst > _MOST_ROUNDING_ERROR and arm[0] is not control[0]:
        return "wrong", f"a matmul in bf16 moves a value by {worst:.0%}; lower rewrite.tolerance"
    fault = _check_losses(control, arm).fault
    return ("wrong", fault) if fault else None


def judge(
    entrants: Sequence[Entrant], trials: Sequence[Sequence[Trial]], look: int = 1
) -> list[Comparison | None]:
    misread = [max((trial.misread for trial in own), default=0.0) for own in trials]
    return schedule_of(entrants).judge(list(map(costs, trials)), look, misread)


def _middle(trials: Sequence[Trial], name: str) -> float | None:
    values = [value for trial in trials if (value := getattr(trial, name)) is not None]
    return median(values) if values else None


def run_command(entrant: Entrant) -> str:
    kept = [o for o in entrant.arm.overrides if not o.key.startswith(_NOT_FOR_A_RUN)]
    words = ["jaxrig run", command_line(kept)]
    if own := without_baked(entrant.site.environ).get("XLA_FLAGS"):
        words.insert(0, f"XLA_FLAGS={shlex.quote(own)}")
    if entrant.job.script:
        words.append(shlex.join(["--", *secrets.masked_words(entrant.job.script)]))
    return " ".join(filter(None, words))


def _too_wide(comparison: Comparison, trials: Sequence[Trial]) -> str:
    low, high = comparison.interval
    cure = "raise bench.trials, or give bench.seconds"
    if any(trial.misread > 0.01 for trial in trials):
        cure = "its progress bar is coarse, so print a line such as step_time=0.2134"
    return (
        f"too wide to tell: it may run at {low:.3g} to {high:.3g} times the control's speed; {cure}"
    )


def _arm(control: Entry, arm: Entry, comparison: Comparison | None) -> ArmResult:
    entrant, own = arm
    verdict, cause = objection(control, arm) or (None, None)
    seconds = [trial.step_seconds for trial in own if trial.step_seconds]
    note = None
    if verdict == "failed":
        comparison, seconds = None, []
    elif entrant is control[0]:
        comparison = Comparison(1.0, (1.0, 1.0), "control")
        if fault := losses.diverged([trial.curve for trial in own]):
            note = f"{fault}, so its times may not be those of a healthy run"
    elif any(trial.rounding_error is None for trial in own):
        note = "what its rounding does was not measured, and a mean loss may not show it"
    elif comparison and not comparison.decided and not verdict:
        note = _too_wide(comparison, own)
    elif not entrant.job.script and _model(entrant) != _model(control[0]):
        note = "it is another model than the control"
    compiled = [trial for trial in own if not trial.reused]
    return {
        "name": entrant.arm.name,
        "step_seconds": statistics.typical(seconds) if seconds else None,
        "speedup": comparison.speedup if comparison else None,
        "interval": comparison.interval if comparison else None,
        "verdict": verdict or (comparison.verdict if comparison else None),
        "decided": comparison.decided if comparison else None,
        "cause": cause,
        "note": note,
        "rounding_error": _middle(own, "rounding_error") or None,
        "losses_compared": _check_losses(control, arm).compared,
        "trial_seconds": seconds,
        "compiles": len(compiled),
        # A trial that loads its program neither waits for the compiler nor holds its memory.
        "compile_seconds": _middle(compiled, "compile_seconds"),
        "warmup_seconds": _middle(compiled, "warmup_seconds"),
        "peak_bytes": _middle(compiled, "peak_bytes"),
        "tokens_per_step": _middle(own, "tokens_per_step"),
        "command": run_command(entrant),
        "env": entrant.job.environment.values(),
        "flags": entrant.job.environment.flag_values,
        "config": entrant.job.config.settings(),
    }


def _conclusion(results: Sequence[ArmResult]) -> tuple[str, ArmResult | None]:
    control = results[0]
    if control["verdict"] == "failed":
        return "The control failed, so there is no winner.", None
    if len(results) == 1:
        return f"Every arm is the same as {control['name']} here. To run that:", control
    faster = [arm for arm in results if arm["verdict"] == "faster"]
    if not faster:
        return f"No arm is shown to be faster than {control['name']}. To run that:", control
    best = max(faster, key=lambda arm: arm["speedup"] or 0.0)
    speedup = best["speedup"] or 0.0
    rivals = [arm for arm in results[1:] if arm is not best and not arm["cause"]]
    close = [arm["name"] for arm in rivals if arm["interval"] and arm["interval"][1] > speedup]
    text = f"{best['name']} is the fastest, at {speedup:.3f}x"
    if close:
        text += f" ({', '.join(close)} may be as fast)"
    if best["config"]["precision"]["matmul"] and not control["config"]["precision"]["matmul"]:
        text += ". FP8 changes the numbers, and a trial is too short to show that it trains as well"
    return f"{text}. To run it:", best


def _span(counts: Sequence[int]) -> str:
    low, high = min(counts), max(counts)
    return str(low) if low == high else f"{low} to {high}"


def _method(results: Sequence[ArmResult], sample: Trial, confidence: float) -> str:
    timed = [arm for arm in results if arm["step_seconds"]]
    if not timed:
        return "No trial gave a time."
    counts = [len(arm["trial_seconds"]) for arm in timed]
    compiles = [arm["compiles"] for arm in timed]
    method = f"{_span(counts)} trials per arm"
    if compiles != counts:
        method += f", from {_span(compiles)} compiles"
    method += f"; a trial counts as {_TIMED_BY[sample.timed_by]}"
    if sample.form:
        method += f" (read as: {sample.form})"
    method += f". The intervals hold together at {confidence:.0%}."
    if len({arm["tokens_per_step"] for arm in timed}) > 1:
        method += " The batches differ, so speedups are per token."
    unchecked = [a["name"] for a in results[1:] if a["step_seconds"] and not a["losses_compared"]]
    if unchecked:
        method += f" Losses could not be compared for {', '.join(unchecked)}."
    return method


def bench(
    entrants: Sequence[Entrant],
    trials: Sequence[Sequence[Trial]],
    left_out: dict[str, str],
    comparisons: Sequence[Comparison | None] | None = None,
) -> BenchResult:
    """`comparisons` are those of each arm's last look. Without them, this is the only look."""
    first, entries = entrants[0], list(zip(entrants, trials, strict=True))
    judged = zip(entries, comparisons or judge(entrants, trials), strict=True)
    results = [_arm(entries[0], entry, comparison) for entry, comparison in judged]
    conclusion, winner = _conclusion(results)
    sample = next((trial for own in trials for trial in own if not trial.cause), Trial())
    return {
        "format": BENCH_FORMAT,
        "platform": first.job.platform,
        "headline": record.headline(first.site, first.job),
        "hardware": record.hardware(first.site, first.job),
        "versions": versions(),
        "timed_by": sample.timed_by,
        "method": _method(results, sample, first.job.config.bench.confidence),
        "arms": results,
        "left_out": left_out,
        "conclusion": conclusion,
        "winner": winner["name"] if winner else None,
        "command": winner["command"] if winner else None,
    }
