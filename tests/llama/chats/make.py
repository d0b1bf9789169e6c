"""Writes expected.json: Transformers' tokens, answers and loss for each conversation alone.

    python tests/llama/chats/make.py        (in an environment with requirements/peer.txt)

Transformers finds the answers by the templates' `generation` tags. The tests take those out.
"""

import json
import runpy
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

HERE = Path(__file__).parent
MODELS = HERE.with_name("pretrained")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
TOKENIZERS = {
    "llama": {
        "special": (
            "<|begin|>",
            "<|end_of_text|>",
            "<|head|>",
            "<|body|>",
            "<|eot_id|>",
            "<|eom_id|>",
        ),
        "settings": {"bos_token": "<|begin|>", "eos_token": "<|eot_id|>"},
    },
    "mistral": {
        "special": ("<unk>", "<s>", "</s>"),
        "style": "llama",
        "settings": {"bos_token": "<s>", "eos_token": "</s>"},
    },
    "qwen3": {
        "special": (
            "<|endoftext|>",
            "<|im_start|>",
            "<|im_end|>",
            "<think>",
            "</think>",
            "</call>",
        ),
        "settings": {"eos_token": "<|im_end|>"},
    },
}


def write_model(folder, family, template):
    shapes = json.loads((MODELS / "expected.json").read_text())[family]["shapes"]
    for name in shapes.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        shapes[name][0] = VOCAB
    write_tokenizer = runpy.run_path(str(HERE.parents[1] / "support/tokenizer.py"))[
        "write_tokenizer"
    ]
    write_tokenizer(folder, **TOKENIZERS[family])
    weights = runpy.run_path(str(MODELS / "make.py"))["weights"](shapes)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((MODELS / f"{family}.json").read_text()) | {"vocab_size": VOCAB}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def by_tags(tokenizer, chat):
    found = tokenizer.apply_chat_template(
        chat["messages"], tools=chat.get("tools"), return_assistant_tokens_mask=True
    )
    return found["input_ids"], found["assistant_masks"]


def by_turns(tokenizer, chat):
    """SmolLM2's template only ever adds to its text, and puts a line end after each end token."""

    def ids(messages, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    messages = chat["messages"]
    counted = [0] * len(ids(messages))
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids(messages[:number], add_generation_prompt=True))
            end = len(ids(messages[: number + 1])) - 1
            counted[start:end] = [1] * (end - start)
    return ids(messages), counted


def scored(name, chats, find):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    for chat in chats:
        ids, counted = find(tokenizer, chat)
        labels = [token if counts else -100 for token, counts in zip(ids, counted, strict=True)]
        with torch.no_grad():
            loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        yield {"ids": ids, "counted": "".join(map(str, counted)), "loss": loss}


def chats_of(path, count=None):
    return list(map(json.loads, path.read_text().splitlines()[:count]))


if __name__ == "__main__":
    expected = {
        "smollm2": list(
            scored(SMOLLM2, chats_of(HERE.parents[2] / "examples/chat.jsonl", 4), by_turns)
        )
    }
    for family in TOKENIZERS:
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder), family, (HERE / f"{family}.jinja").read_text())
            expected[family] = list(scored(folder, chats_of(HERE / "chats.jsonl"), by_tags))
    lines = ",\n".join(f' "{name}": {json.dumps(each)}' for name, each in expected.items())
    (HERE / "expected.json").write_text(f"{{\n{lines}\n}}\n")
