"""`jaxrig generate`: a model's answer to a prompt. And the answers that end a fine-tuning."""

import math
import pickle
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

from jaxrig.cluster import rendezvous
from jaxrig.cluster.launchers import Cluster
from jaxrig.commands.invocation import Invocation
from jaxrig.config.overrides import merged, parse, single
from jaxrig.config.schema import PRECISIONS, Config
from jaxrig.data import tokenizer
from jaxrig.job.prepare import prepare
from jaxrig.job.resolve import Job
from jaxrig.job.site import Site, check_runnable, survey
from jaxrig.launch import failure
from jaxrig.launch.launcher import launch
from jaxrig.launch.supervisor import Outcome
from jaxrig.llama import generate_source, samples
from jaxrig.llama.config import ModelConfig
from jaxrig.llama.generate_source import REQUEST, Request, Source
from jaxrig.llama.pretrained import Weights
from jaxrig.llama.sizing import hub_variables
from jaxrig.plan.compiler import free_bytes
from jaxrig.util import units
from jaxrig.util.errors import UsageError, say, tell

TASK = "jaxrig.llama.generate:task"
_SAMPLES_SECONDS = 180
_USABLE_SHARE = 0.7  # of a GPU's memory, of which JAX takes 0.75
# The rest of the command line is about training, or is read before the rank starts.
_FOR_THE_RANK = ("gpu", "precision", "env", "nccl", "xla.flags", "launch.compile_cache")


def _needed_bytes(model: ModelConfig, request: Request, precision: str) -> int:
    places = len(request.prompts) * (max(map(len, request.prompts)) + request.tokens)
    cache = 2 * model.layers * model.kv_width * places
    return (model.parameters + cache) * PRECISIONS[precision].bytes


def _devices(site: Site, needed: int) -> int:
    """One if that will do, and else all of this host's."""
    gpus = site.inventory.gpus[: site.config.launch.processes]
    room = _USABLE_SHARE * (gpus[0].memory_bytes or math.inf) if gpus else free_bytes()
    if needed > room * (len(gpus) or 1):
        raise UsageError(
            f"the model needs an estimated {units.size(needed)}, and this host has room for "
            f"{units.size(int(room * (len(gpus) or 1)))}",
            remedy="use more or larger GPUs; precision=bf16 needs half as much as fp32",
        )
    return 1 if needed <= room else len(gpus)


def _alone(site: Site, model: ModelConfig, request: Request) -> tuple[Site, Job]:
    """One process on this host, whatever job the launcher is a part of."""
    devices = _devices(site, _needed_bytes(model, request, site.config.precision.name))
    words = ["launch.mode=per_node", f"launch.processes={devices}", "launch.stall_seconds=0"]
    kept = [override for override in site.overrides if override.key.startswith(_FOR_THE_RANK)]
    overrides, member = merged(kept, parse(words)), site.members[site.cluster.index]
    site = replace(site, cluster=Cluster(), members=(member,), peers=rendezvous.alone())
    # Settled as a script is, since training's sizes and rules do not bear on it.
    return site, replace(prepare(site, overrides, script=(TASK,)), script=())


def _answered(site: Site, source: Source, request: Request, seconds: float | None) -> Outcome:
    site, job = _alone(site, source.model, request)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, REQUEST).write_bytes(pickle.dumps(request))
        return launch(site, job, TASK, Path(folder), echo=False, limit_seconds=seconds)


def _show_samples(site: Site, config: Config) -> int | None:
    source, request, chosen = samples.asked(config)
    say("answering a few prompts, before and after; generate.samples=0 leaves this out")
    outcome = _answered(site, source, request, _SAMPLES_SECONDS)
    if outcome.stopped_by:
        return outcome.stopped_by
    if outcome.failure and outcome.failure.kind == "hang":
        raise UsageError(f"they take over {_SAMPLES_SECONDS} s; `generate` has no such limit")
    if outcome.failure:
        raise UsageError(outcome.failure.line)
    tell(*samples.report(source, request, chosen, outcome.reports[0]["result"]["answers"]))
    return None


def after_run(site: Site, job: Job) -> int | None:
    """Of a fine-tuning on conversations. Returns the signal that cut it short, if one did."""
    try:
        with hub_variables(job.config):
            return _show_samples(site, job.config)
    except KeyboardInterrupt:
        return signal.SIGINT
    except Exception as error:  # the run is finished and saved, whatever happens here
        say(f"no answers are shown: {error.cause if isinstance(error, UsageError) else error}")
        return None


def _with_texts(config: Config, typed: dict[str, str]) -> Config:
    texts = {key.removeprefix("generate."): text for key, text in typed.items()}
    config = replace(config, generate=replace(config.generate, **texts))  # type: ignore[arg-type]
    if not config.generate.prompt:
        raise UsageError("generate needs a prompt", remedy="add generate.prompt='Who are you?'")
    try:
        f"{config.generate.prompt}{config.generate.system}".encode()
    except UnicodeError:
        raise UsageError("the prompt is not UTF-8", remedy="convert it with iconv") from None
    return config


def _length(config: Config, source: Source, prompt: list[int]) -> int:
    """The default shrinks to what the context leaves."""
    wanted = config.generate.tokens
    room = source.context - len(prompt) if source.context else wanted
    if room < 1 or (room < wanted and "generate.tokens" in config.given):
        raise UsageError(
            f"the prompt's {len(prompt):,} tokens and generate.tokens={wanted} are past the "
            f"model's context of {source.context:,}",
            remedy="shorten the prompt" + f", or set generate.tokens={room}" * (room > 0),
        )
    return min(wanted, room)


def main(invocation: Invocation) -> int:
    site = survey(single(invocation.overrides))
    config = _with_texts(site.config, invocation.texts)
    check_runnable(site)
    for finding in site.findings:
        if finding.level == "problem":
            raise UsageError(finding.text, remedy=finding.remedy)
    with hub_variables(config):
        source = generate_source.opened(config)
        words = tokenizer.load(source.config)
        prompt = generate_source.encoded(source.config, words)
        if not prompt or max(prompt) >= source.model.vocab:
            raise UsageError(
                f"the prompt has no tokens, or one past the model's {source.model.vocab:,}",
                remedy="give other text, or set data.tokenizer to the model's own",
            )
        request = Request(
            models=[config],
            prompts=[prompt],
            stops=source.stops or [words.end],
            tokens=_length(config, source, prompt),
            temperature=config.generate.temperature,
            seed=config.train.seed,
        )
        if config.checkpoint.dir is None:  # a download shows its progress here, and not in a rank
            Weights(source.model)
    outcome = _answered(site, source, request, None)
    if outcome.stopped_by:
        return 128 + outcome.stopped_by
    if failed := outcome.failure:
        if failed.kind == "refused":
            say(failed.details.rstrip())
        else:
            say(failure.report(replace(failed, cause=failed.line), False))
        return failed.code
    ids, how = generate_source.ending(request, outcome.reports[0]["result"]["answers"][0][0])
    tell(generate_source.decoded(words, ids))
    say(how)
    return 0
