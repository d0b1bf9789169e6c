"""Small chat models, and what Transformers makes of a few conversations (llama/chats/make.py)."""

import json
import re
import runpy

from support import ROOT

FOLDER = ROOT / "tests/llama/chats"
MAKER = runpy.run_path(str(FOLDER / "make.py"))
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
FAMILIES = list(MAKER["TOKENIZERS"])
FILE = FOLDER / "chats.jsonl"


def template(family):
    """With no generation tags, as most real ones."""
    text = (FOLDER / f"{family}.jinja").read_text()
    return re.sub(r"(end)?generation %", lambda tag: "endif %" if tag[1] else "if true %", text)


def write_model(folder, family):
    return MAKER["write_model"](folder, family, template(family))


def mean_loss(name):
    counts = [each["counted"].count("1") for each in EXPECTED[name]]
    return sum(n * each["loss"] for n, each in zip(counts, EXPECTED[name], strict=True)) / sum(
        counts
    )
