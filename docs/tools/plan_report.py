"""Runs `jaxrig plan`, and draws a part of what it printed as docs/pictures/plan.svg."""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parents[2]
PICTURE = ROOT / "docs/pictures/plan.svg"
JOB = ("model=llama3_70b", "target.gpu=h100", "target.count=128")
SETTINGS = (*JOB, "xla=none,combined,pipelined,auto")
SHOWN, NEXT = "\nxla=pipelined\n", "\nxla=auto\n"  # one arm is shown in full
COLUMNS = 104
# Rich's own template fetches a font.
TEMPLATE = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">
<style>
.{unique_id}-matrix {{
  font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace;
  font-size: {char_height}px;
}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def report() -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxrig", "plan", *SETTINGS, f"run_dir={folder}"]
        return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")


def picture(printed: str) -> str:
    arm = printed[printed.index(SHOWN) : printed.index(NEXT)]
    comparison = printed[printed.index("\narm ") :]
    text = Text("\n".join(line.rstrip() for line in f"...{arm}...{comparison}".splitlines()))
    text.highlight_regex(r"(?m)^xla=pipelined.*", "bold cyan")
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text(" ".join(["$ jaxrig plan", *SETTINGS]), style="bold"))
    console.print(text)
    return console.export_svg(title="", code_format=TEMPLATE, unique_id="plan")


if __name__ == "__main__":
    PICTURE.write_text(picture(report()), encoding="utf-8")
