"""The rule of data/answers.py under templates with the faults of real ones, and their limits."""

import json

import pytest

from jaxrig.data import answers, chats, templates, tokenizer
from jaxrig.data.answers import Answers
from jaxrig.data.templates import Template
from jaxrig.util.errors import UsageError
from support import the_rule
from support.chats import template
from support.tokenizer import write_tokenizer

SPECIAL = ("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "</call>")
CALLS = "{% for c in m.tool_calls or [] %}[{{ c.function.name }} ARGUMENTS]{% endfor %}"
TOOLS = "{{ tools | tojson if tools else '' }}"


def chatml(body="{{ m.content }}", opening="", end="<|im_end|>\n"):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + end + "{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def with_calls(arguments):
    return TOOLS + chatml("{{ m.content or '' }}" + CALLS.replace("ARGUMENTS", arguments))


# Like Mistral Nemo's: roles must alternate, and only a question that is last has the system prompt.
STRICT = """{% set system = messages[0].content if messages[0].role == "system" else "" %}
{% for m in messages if m.role in ("user", "assistant") and not m.tool_calls %}
{% if (m.role == "user") != (loop.index is odd) %}{{ raise_exception("alternate") }}{% endif %}
{% endfor %}{{ tools | tojson if tools else "" }}{% for m in messages %}
{% if m.role == "user" %}[INST]{{ system if loop.last else "" }} {{ m.content }}[/INST]
{%- elif m.tool_calls %}{{ m.tool_calls | map(attribute="function") | list | tojson }}</s>
{%- elif m.role == "tool" %}[RESULT]{{ m.content }}[/RESULT]
{%- elif m.role == "assistant" %}{{ m.content }}</s>{% endif %}{% endfor %}"""
# Each with what it must take. Anything else it may refuse.
TEMPLATES = {
    "plain": (chatml(), {"system"}),
    "no end token": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        {"system"},
    ),
    "cuts thoughts": (chatml("{{ m.content.split('</think>')[-1] }}", "<think>\n"), {"reasoning"}),
    "arguments as JSON": (with_calls("{{ c.function.arguments | tojson }}"), {"tools"}),
    "arguments as text": (with_calls("{{ '' + c.function.arguments }}"), {"tools"}),
    "arguments as they are": (with_calls("{{ c.function.arguments }}"), {"tools"}),
    "strict": (STRICT, {"system"}),
    "strict, with tools": (STRICT, {"tools"}),
    "llama": (template("llama"), {"system", "tools"}),
    "mistral": (template("mistral"), {"system", "tools"}),
    "qwen3": (template("qwen3"), {"system", "tools", "reasoning"}),
}
USER, ANSWER = {"role": "user", "content": "who?"}, {"role": "assistant", "content": "the cat"}
CALL = {"name": "tide", "arguments": {"port": "Ness"}}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    folder = write_tokenizer(tmp_path_factory.mktemp("words"), SPECIAL, settings=settings)
    return tokenizer.Subwords({path.name: path for path in folder.iterdir()})


@pytest.fixture(scope="module")
def marker(words):
    known = {}

    def marker(text):
        if text not in known:
            known[text] = Answers(text and Template({"default": text}, words.settings, None), words)
        return known[text]

    return marker


@pytest.fixture
def counted(marker):
    def counted(text, *messages, joint=None):
        chat = chats.make(list(messages), 0, "", {})._replace(joint=joint)
        return [(text, [text[a:b] for a, b in spans]) for text, spans in marker(text).mark(chat)]

    return counted


@pytest.mark.parametrize(("text", "takes"), TEMPLATES.values(), ids=TEMPLATES)
def test_the_rule_holds_or_the_data_is_refused(marker, words, text, takes):
    for seed in range(48):
        kinds = {
            name for bit, name in enumerate(["system", "tools", "reasoning"]) if seed >> bit & 1
        }
        messages, variables = the_rule.conversation(seed, **dict.fromkeys(kinds, True))
        try:
            texts = marker(text).mark(chats.make(messages, 0, "", variables))
        except UsageError as error:
            assert not kinds <= takes, error
            assert "leaves out the" in error.cause
        else:
            the_rule.check(messages, texts, [words.spelled([n]) for n in marker(text).end_tokens])


def test_only_an_answer_that_would_be_cut_gets_a_text_of_its_own(counted):
    thinking = ANSWER | {"reasoning": "hm"}
    first, rest = counted(template("qwen3"), USER, thinking, USER, ANSWER, USER, ANSWER)
    assert first[1] == ["<think>\nhm\n</think>\n\nthe cat<|im_end|>"]
    assert len(rest[1]) == 2
    assert "hm" not in rest[0]


@pytest.mark.parametrize(
    "message",
    [
        {
            "role": "assistant",
            "tool_calls": [{"function": CALL | {"arguments": '{"port":"Ness"}'}}] * 2,
        },
        {"role": "assistant", "content": None, "tool_calls": json.dumps([CALL, CALL])},
        {"from": "function_call", "value": json.dumps([CALL, CALL])},
        {"role": "assistant", "function_call": CALL, "tool_calls": [CALL]},
    ],
)
def test_every_spelling_of_calls_is_the_same(counted, message):
    ((_, said),) = counted(TEMPLATES["arguments as JSON"][0], USER, message)
    assert said == ['[tide {"port": "Ness"}]' * 2 + "<|im_end|>"]


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"label": False},
        {"train": 0},
        {"weight": "0"},
        {"Train": "False"},
        {"weight": "0.00E+00"},
    ],
)
def test_an_answer_that_is_marked_does_not_count(mark):
    assert chats.make([USER, ANSWER | mark, USER, ANSWER | {"loss": 1}], 0, "", {}).answers == [3]


CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}


@pytest.mark.parametrize(
    ("text", "messages", "cause"),
    [
        (chatml(), [USER, CALLING], "leaves out the tool calls of message 2"),
        (chatml(), [USER, CALLING | {"weight": 0}, USER, ANSWER], "tool calls of message 2"),
        (chatml(), [USER, ANSWER | {"thinking": "a"}], "leaves out the reasoning"),
        (template("llama"), [USER, CALLING | {"content": "t"}], "leaves out the text"),
        (template("llama"), [USER, CALLING | {"tool_calls": [CALL] * 2}], "the tool calls"),
        (chatml("{{ m.content[:-1] }}"), [USER, ANSWER], "leaves out the text"),
        (chatml("{{ m.content * 2 }}"), [USER, ANSWER], "repeats message 2"),
        (STRICT, [USER, {"role": "developer", "content": "a"}, ANSWER], r"2 \(developer\)"),
        (chatml(), [USER | {"content": "<|im_start|>user\nwho?"}, ANSWER], "framed twice"),
        (chatml(), [USER | {"content": "<s>[INST] who? [/INST]"}, ANSWER], "framed twice"),
        (chatml(), [USER, ANSWER | {"weight": 0.5}], "either counts or does not"),
        (chatml(), [USER, CALLING | {"tool_calls": [CALL | {"arguments": "{"}]}], "not JSON"),
        (chatml(), [USER, CALLING | {"tool_calls": [CALL] * 999}], "1,001 messages and tool calls"),
        (None, [USER, ANSWER], "no chat template"),
    ],
)
def test_what_cannot_be_learnt_as_it_is_said_is_refused(counted, text, messages, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        counted(text, *messages)
    assert caught.value.remedy


def test_text_that_is_templated_already_gets_no_second_frame_or_end(counted):
    ((whole, said),) = counted(chatml(), USER, ANSWER)
    ended = ANSWER | {"content": "the cat<|im_end|>\n"}
    assert counted(chatml(), USER, ended) == [(whole, said)]
    prompt = USER | {"content": whole.partition("the cat")[0]}
    assert counted(chatml(), prompt, ended, joint="") == [(whole.rstrip(), said)]


def test_a_pair_needs_no_template(counted):
    assert counted(None, USER, ANSWER, joint="\n") == [("who?\nthe cat</s>", ["the cat</s>"])]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "0.5 s"),
        ("{{ 9 ** (9 ** 9) }}", "0.5 s"),
        ("{{ 'a' * 10 ** 10 }}", "of memory or"),
        ("{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "of memory or"),
        ("{% if %}", "does not compile: line 1"),
        ("{% for a in b %}" * 30 + "{% endfor %}" * 30, "does not compile"),
        ("{% break %}", "does not compile"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ namespace(__class__=1) }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "fails"),
    ],
)
def test_a_template_is_a_strangers_code(monkeypatch, text, cause):
    monkeypatch.setattr(templates, "MOST_SECONDS", 0.5)
    with pytest.raises(UsageError, match=cause):
        Template({"default": text}, {}, None).render([USER], {})


def test_a_conversation_has_a_limit_of_time(counted, monkeypatch):
    monkeypatch.setattr(answers, "MOST_SECONDS", -1)
    with pytest.raises(UsageError, match="split the conversation"):
        counted(chatml(), USER, ANSWER)
