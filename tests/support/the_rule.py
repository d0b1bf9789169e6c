"""Generated conversations in which each piece is a word of its own, and the rule that they test:
all that an answer says is in the tokens that count, once, and nothing else counts."""

import itertools
import json
import random
import re

WORD = re.compile(r"(?:say|see)\d+x")  # what is to count, and what is only shown


def conversation(seed, tools=False, reasoning=False, system=False):
    """The messages, and more for the template."""
    draw, numbers = random.Random(seed), itertools.count()

    def word(counts=False):
        return f"{'say' if counts else 'see'}{next(numbers)}x"

    def answer(counts, **fields):
        message = {"role": "assistant", "content": "", "weight": int(counts)} | fields
        if reasoning and draw.random() < 0.7:
            key = draw.choice(["content", "reasoning_content", "reasoning", "thinking"])
            thought = f"{word(counts)}, so"
            inline = f"<think>\n{thought}\n</think>\n\n{message['content']}"
            message[key] = inline if key == "content" else thought
        return message

    messages = [{"role": "system", "content": word()}] if system else []
    turns = draw.randint(1, 3)
    for turn in range(turns):
        messages.append({"role": "user", "content": f"{word()}?"})
        if tools and (not turn or draw.random() < 0.5):
            arguments, name = {"port": word(True)}, f"call{next(numbers):05}"
            spelt = draw.choice([arguments, json.dumps(arguments)])
            call = {
                "id": name,
                "type": "function",
                "function": {"name": "tide", "arguments": spelt},
            }
            messages.append(answer(True, tool_calls=[call]))
            messages.append(
                {"role": "tool", "content": word(), "tool_call_id": name, "name": "tide"}
            )
        counts = turn + 1 == turns or draw.random() < 0.8
        messages.append(answer(counts, content=f'{word(counts)} "é"\n{word(counts)}.'))
    port = {"type": "string", "description": "where"}
    parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    tool = {"name": "tide", "description": "the tide", "parameters": parameters}
    return messages, {"tools": [{"type": "function", "function": tool}]} if tools else {}


def check(messages, texts, end_tokens):
    """`texts` are what `Answers.mark` made of them, and `end_tokens` those that it noted."""
    spans = [(text, start, end) for text, own in texts for start, end in own]
    counted = [word for text, start, end in spans for word in WORD.findall(text[start:end])]
    assert sorted(counted) == sorted(w for w in WORD.findall(json.dumps(messages)) if "say" in w)
    for text, start, end in spans:
        assert text[:end].endswith(tuple(end_tokens))
        assert not re.search("<[^<>]*$", text[:start])
        assert '\\"port' not in text[start:end] and "'port'" not in text[start:end]
        first = WORD.search(text, start)[0]
        before = itertools.takewhile(lambda each, own=first: own not in json.dumps(each), messages)
        shown = WORD.findall(json.dumps([each for each in before if each["role"] != "assistant"]))
        assert set(shown) <= set(WORD.findall(text[:start]))
