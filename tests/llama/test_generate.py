"""`jaxrig generate`, and the answers that end a fine-tuning."""

import json
import subprocess
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxrig.cli import interpret
from jaxrig.config.compose import compose
from jaxrig.config.overrides import parse
from jaxrig.data import tokenizer
from jaxrig.llama import generate, generate_source
from support import ROOT, chats, clean_environ, devices, models  # noqa: F401 (it makes them)
from support.in_process import InProcess

TEXT = list((models.FOLDER / "text.txt").read_bytes())
PROMPTS = [TEXT[:70], TEXT[:3]]  # one of two chunks, and one that is nearly all padding
GREEDY = {  # from `generate` of Transformers 5, in fp32
    "llama": [[116, 79, 185, 143, 211, 73, 24, 43], [163, 143, 225, 255, 143, 116, 7, 24]],
    "mistral": [[29, 109, 122, 54, 94, 26, 13, 234], [130, 13, 72, 98, 177, 83, 181, 219]],
    "qwen2": [[42, 184, 238, 99, 177, 78, 83, 156], [157, 125, 122, 254, 135, 128, 203, 142]],
    "qwen3": [[109, 162, 45, 152, 225, 43, 152, 225], [68, 162, 15, 68, 97, 43, 223, 221]],
}
PROSE = ['"Hi", he said: [1, 2]? "No"', "007", "null", "choice(a,b)", "${x} $(y $5 #é\\\n'a'\n"]


def config_of(*words):
    return compose(parse(words), "cpu", None)


def request_of(*names, **changes):
    usual = {"prompts": PROMPTS, "stops": [], "tokens": 8, "temperature": 0, "seed": 0}
    return generate_source.Request(models=list(map(config_of, names)), **usual | changes)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "count"), [("llama", 1), ("mistral", 1), ("qwen2", 4), ("qwen3", 1)]
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, family, count):
    name, *_ = models.write_model(tmp_path / "model", family)
    long, short = GREEDY[family]
    request = request_of(name, stops=[long[4]])
    assert generate.answers(request, "fp32", jax.devices()[:count]) == [[long[:5], short]]


@pytest.mark.ranks
def test_sampling_follows_the_seed(tmp_path):
    name, *_ = models.write_model(tmp_path / "model", "llama")
    request = request_of(name, name, temperature=2.0)
    first, again = generate.answers(request, "bf16", jax.devices()[:1])
    other, _ = generate.answers(replace(request, seed=1), "bf16", jax.devices()[:1])
    assert first == again != other


@pytest.mark.parametrize("text", PROSE)
def test_a_prompt_arrives_as_it_was_typed(text):
    word = f"generate.prompt={text}"
    make = ["make", "generate", word, "RUNNER=local", "JAXRIG=printf '%s\\0'", "SETUP="]
    words = subprocess.check_output(make, cwd=ROOT, env=clean_environ(), text=True).split("\0")
    assert interpret(words[:-1]).texts == {"generate.prompt": text}


def test_the_template_frames_a_prompt_and_with_none_it_is_continued(tmp_path):
    folder = chats.write_model(tmp_path, "mistral")
    config = config_of(f"model.pretrained={folder}", "generate.prompt=cat")
    words = tokenizer.load(config)
    (framed,) = words.ids_of_each(["<s>[INST] cat [/INST]"])
    assert generate_source.encoded(config, words) == framed.tolist()
    (folder / "chat_template.jinja").unlink()
    assert words.spelled(generate_source.encoded(config, words)) == "<s>▁cat"


def test_bad_input_is_refused(no_ranks):
    model = f"model.pretrained={chats.write_model(no_ranks.folder / 'model', 'llama')}"
    asked = ("generate", model, "generate.prompt=the cat")
    no_ranks("generate", model).refused("needs a prompt")
    no_ranks("generate", "generate.prompt=a").refused("needs a model")
    no_ranks(*asked, "checkpoint.dir=nowhere").refused("no checkpoint")
    no_ranks(*asked, "generate.tokens=4096").refused("context of 2,048")
    no_ranks.write("model/chat_template.jinja", "{{ messages[-1].content }}")
    no_ranks(*asked, "generate.system=Be brief.").refused("leaves out generate.system")


@pytest.mark.ranks
def test_a_fine_tuning_shows_answers_and_its_exports_give_the_same(cli, cache):
    base = chats.write_model(cli.folder / "model", "qwen3")
    talks = [{"prompt": f"the cat {n}\x1b[2J", "completion": "sat"} for n in range(4)]
    cli.write("talks.jsonl", "\n".join(map(json.dumps, talks)))
    words = ("data.path=talks.jsonl", "lora.rank=2", "train.steps=2", "train.learning_rate=0.5")
    words += ("launch.processes=1", "checkpoint.dir=saved", "generate.tokens=6")
    run = cli(f"model.pretrained={base}", *words, "generate.samples=2").ok()
    lines = run.out.splitlines()[-8:]
    labels = [line.partition(":")[0].strip() for line in lines]
    assert labels[::4] == ["held out", "trained on"]
    assert labels[1:4] == ["data", "before", "after"]
    assert lines[2].split()[1:] != lines[3].split()[1:]
    assert "stop" in lines[3].rpartition("[")[2]
    assert "\x1b" not in run.out
    assert " export checkpoint.dir=saved " in run.err.splitlines()[-1]

    here = InProcess(cli.folder, cache)
    here("export", "checkpoint.dir=saved", "export.dir=merged").ok()
    here("export", "checkpoint.dir=saved", "export.dir=adapter", "export.adapter=true").ok()
    with here.inside():
        names = ("checkpoint.dir=saved", "model.pretrained=merged", "model.pretrained=adapter")
        saved, *exports = (generate_source.opened(config_of(name)) for name in names)
        tensors = dict(saved.tensors)
        for export in exports:
            np.testing.assert_equal(dict(export.tensors), tensors)
            assert {*export.stops} == {*saved.stops}
    asked = cli("generate", names[2], "generate.prompt=Who, me?", "generate.tokens=6").ok()
    assert asked.out.strip()
    assert "stop" in asked.err.splitlines()[-1]
