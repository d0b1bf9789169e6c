"""A few prompts of a finished fine-tuning, to answer before and after it. Needs no JAX."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jaxrig.config.schema import Config
from jaxrig.data import corpus, tokenizer
from jaxrig.data.conversations import Conversations, Packed
from jaxrig.llama import generate_source, saved
from jaxrig.llama.generate_source import Request, Source, decoded, ending
from jaxrig.util.errors import UsageError

_LONGEST_PROMPT = 1024  # tokens
_SPARE_TOKENS = 8  # for an answer, beyond twice the data's longest
_LOOKED_AT = 256  # conversations on each side of the split
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 88, 300


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]  # the data's own
    held_out: bool


def _samples(conversations: Packed, held_out: bool, longest: int) -> Iterator[Sample]:
    """Each conversation up to its first answer."""
    for number in sorted(conversations.numbers[:_LOOKED_AT]):
        ids, counts = conversations.stream.conversation(number)
        start = int(counts.argmax())
        if 0 < start <= longest:
            length = len(list(itertools.takewhile(bool, counts[start:])))
            yield Sample(ids[:start].tolist(), ids[start : start + length].tolist(), held_out)


def _chosen(config: Config, longest: int) -> list[Sample]:
    training = corpus.open_corpus(config)
    assert isinstance(training, Conversations)
    validation = corpus.validation_of(config, training, saved.whole(config)[3]["trained"])
    found = _samples(training, False, longest)
    if isinstance(validation, Packed):
        found = itertools.chain(_samples(validation, True, longest), found)
    distinct: dict[tuple[int, ...], Sample] = {}
    for sample in found:
        distinct.setdefault(tuple(sample.prompt), sample)
        if len(distinct) == config.generate.samples:
            break
    return list(distinct.values())


def asked(config: Config) -> tuple[Source, Request, list[Sample]]:
    """`config` is the run's. A UsageError says why there is nothing to show."""
    if config.checkpoint.dir is None:
        raise UsageError("nothing was saved")
    if config.data.loss == "all":
        raise UsageError("with data.loss=all, no prompt is apart from its answer")
    after = replace(config, export=replace(config.export, step=None, adapter=False))
    before = replace(after, checkpoint=replace(config.checkpoint, dir=None))
    source = generate_source.opened(after)
    assert source.context is not None
    tokens = min(config.generate.tokens, source.context // 2)
    longest = min(_LONGEST_PROMPT, source.context - tokens)
    samples = _chosen(config, longest)
    if not samples:
        raise UsageError(f"no prompt of up to {longest:,} tokens was found")
    if "generate.tokens" not in config.given:  # a model that rambles is not waited for
        tokens = min(tokens, max(2 * len(each.answer) for each in samples) + _SPARE_TOKENS)
    request = Request(
        models=[before, after],
        prompts=[sample.prompt for sample in samples],
        stops=source.stops,
        tokens=tokens,
        temperature=config.generate.temperature,
        seed=config.train.seed,
    )
    return source, request, samples


def report(
    source: Source, request: Request, samples: list[Sample], answers: list[list[list[int]]]
) -> Iterator[str]:
    words = tokenizer.load(source.config)

    def line(ids: list[int]) -> str:
        return " ".join(decoded(words, ids).split())

    def start(ids: list[int]) -> str:
        text = line(ids)
        return text[:_ANSWER_CHARACTERS] + "..." * (len(text) > _ANSWER_CHARACTERS)

    for sample, *both in zip(samples, *answers, strict=True):
        text = line(sample.prompt)
        shown = "..." * (len(text) > _PROMPT_CHARACTERS) + text[-_PROMPT_CHARACTERS:]
        yield f"{'held out' if sample.held_out else 'trained on'}: {shown}"
        yield f"  data:   {start(ending(request, sample.answer)[0])}"
        for when, answer in zip(("before:", "after:"), both, strict=True):
            ids, how = ending(request, answer)
            yield f"  {when:<7} {start(ids)} [{how}]"
