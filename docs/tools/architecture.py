"""Draws docs/pictures/architecture.svg: the way from a command to its results."""

from html import escape
from pathlib import Path
from typing import NamedTuple

PICTURE = Path(__file__).parents[1] / "pictures/architecture.svg"
WIDTH, HEIGHT = 900, 500
BOX_WIDTH, BOX_HEIGHT, LINE_HEIGHT = 260, 80, 18
COLUMNS = (20, 320, 620)
INPUTS, LAUNCHER, WORK, RESULTS = 16, 140, 276, 404  # the top of each row
GREY, BLUE, GREEN, INK = "#f3f4f6", "#dbeafe", "#dcfce7", "#1f2937"


class Box(NamedTuple):
    x: int
    y: int
    colour: str
    title: str
    text: str
    width: int = BOX_WIDTH


LEFT, MIDDLE, RIGHT = COLUMNS
BOXES = (
    Box(LEFT, INPUTS, GREY, "GPUs", "this host's, from NVML,\nor others, from the catalog"),
    Box(MIDDLE, INPUTS, GREY, "Settings", "conf/, your presets and\noverrides: xla=pipelined"),
    Box(RIGHT, INPUTS, GREY, "What to train", "your script, your Workload\nor the built-in Llama"),
    Box(
        LEFT,
        LAUNCHER,
        BLUE,
        "The launcher: the jaxrig command, which never imports JAX",
        "chooses what is left to auto, and checks each flag against the installed XLA\n"
        "the same job is planned, run and measured",
        width=RIGHT + BOX_WIDTH - LEFT,
    ),
    Box(LEFT, WORK, GREEN, "XLA's GPU compiler", "compiles the step,\nand needs no GPU"),
    Box(MIDDLE, WORK, GREEN, "Ranks", "a JAX process for each GPU,\nwatched to its end"),
    Box(RIGHT, WORK, GREEN, "Trials", "fresh ranks for each setting,\nin shuffled rounds"),
    Box(LEFT, RESULTS, GREY, "A plan", "memory, collectives, advice\nand an estimated step"),
    Box(MIDDLE, RESULTS, GREY, "A run", "metrics, checkpoints to export\nand a trace to explain"),
    Box(RIGHT, RESULTS, GREY, "A verdict", "a speedup with its interval,\nor a tuned preset"),
)
COMMANDS = ("plan", "run", "bench, tune")  # one for each column


def box(item: Box) -> list[str]:
    centre = item.x + item.width // 2
    parts = [
        f'<rect x="{item.x}" y="{item.y}" width="{item.width}" height="{BOX_HEIGHT}" rx="8" '
        f'fill="{item.colour}" stroke="#9ca3af"/>',
        f'<text x="{centre}" y="{item.y + 26}" font-weight="bold">{escape(item.title)}</text>',
    ]
    for number, line in enumerate(item.text.splitlines()):
        y = item.y + 47 + number * LINE_HEIGHT
        parts.append(f'<text x="{centre}" y="{y}">{escape(line)}</text>')
    return parts


def arrow(x: int, from_row: int, to_row: int) -> str:
    line = f"M{x} {from_row + BOX_HEIGHT} V{to_row - 2} m-5 -8 l5 8 l5 -8"
    return f'<path d="{line}" fill="none" stroke="{INK}" stroke-width="1.5"/>'


def picture() -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" fill="{INK}" '
        'font-family="DejaVu Sans, Verdana, sans-serif" font-size="14" text-anchor="middle">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="8" fill="white"/>',
    ]
    for item in BOXES:
        parts += box(item)
    for column, command in zip(COLUMNS, COMMANDS, strict=True):
        x = column + BOX_WIDTH // 2
        parts += [arrow(x, INPUTS, LAUNCHER), arrow(x, LAUNCHER, WORK), arrow(x, WORK, RESULTS)]
        parts.append(
            f'<text x="{x + 10}" y="{WORK - 24}" text-anchor="start" '
            f'font-family="DejaVu Sans Mono, monospace">{command}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(picture(), encoding="utf-8")
