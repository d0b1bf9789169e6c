"""What the README and the manual name exists, and what is generated is current."""

import re
import runpy

import pytest

from jaxrig.config import groups
from support import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]  # which also names what is gone
BLOCK = re.compile(r"(?ms)^```.*?^```")
FILE_ENDINGS = {"py", "json", "jsonl", "csv", "html", "yaml", "txt", "md", "svg"}
USERS_PRESETS = {"xla=mine", "xla=ours"}


def prose(page):
    return BLOCK.sub("", page.read_text())


def code(page):
    return "\n".join([*BLOCK.findall(page.read_text()), *re.findall(r"`([^`]+)`", prose(page))])


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def named(pattern, pages):
    found = {(page.name, name) for page in pages for name in re.findall(pattern, code(page))}
    assert found
    return sorted(found)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in readme] == []


def test_make_targets_exist():
    targets = re.findall(r"(?m)^([a-z-]+):.*## ", (ROOT / "Makefile").read_text())
    mentions = named(r"(?m)^(?:\$ )?make ([a-z-]+)", MANUAL)
    assert [(page, name) for page, name in mentions if name not in targets] == []


def test_config_keys_exist():
    known = groups.keys()
    sections = {key.partition(".")[0] for key in known if "." in key}
    sections.remove("workload")  # a workload brings its own
    mentions = named(rf"(?<![\w./-])((?:{'|'.join(sections)})\.[a-z_0-9]+)", PAGES)
    keys = [(page, name) for page, name in mentions if name.split(".")[1] not in FILE_ENDINGS]
    assert [(page, name) for page, name in keys if name not in known] == []


def test_options_exist():
    known = {"gpu=auto", *USERS_PRESETS}
    for group in groups.GROUPS:
        known |= {f"{group}={name}" for name in groups.options(group, groups.packaged_dir())}
    for page, (group, values) in named(
        rf"(?<![\w.])({'|'.join(groups.GROUPS)})=\[?(\w[\w,]*)", PAGES
    ):
        for value in values.strip(",").split(","):
            assert f"{group}={value}" in known, page


@pytest.mark.parametrize(
    ("tool", "function", "file"),
    [("reference", "page", "PAGE"), ("architecture", "picture", "PICTURE")],
)
def test_what_is_generated_is_current(tool, function, file):
    names = runpy.run_path(str(ROOT / f"docs/tools/{tool}.py"))
    assert names[file].read_text() == names[function](), f"run python docs/tools/{tool}.py"


def test_pictures_have_text_and_fetch_nothing():
    pictures = sorted((ROOT / "docs/pictures").glob("*.svg"))
    assert pictures
    for picture in pictures:
        assert "estimated" in picture.read_text()
        assert re.findall(r"https?://[^\"]+", picture.read_text()) == ["http://www.w3.org/2000/svg"]
