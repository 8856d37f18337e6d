"""Every Python snippet in the manual runs, and every link in it leads somewhere."""

import re
import runpy
import shlex
import sys
import types
from functools import partialmethod
from pathlib import Path

import pytest
from lightning import Trainer

import lm_datamodules

from support.processes import finish, start

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
OFFLINE = [
    ROOT / f"docs/{name}.md"
    for name in (
        "tutorial",
        "own-data",
        "filters",
        "stages",
        "steering",
        "buckets",
        "loops",
    )
]


def snippets_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors_of(page):
    text = page.read_text("utf-8")
    headings = re.findall(r"^#+ (.*)", text, re.M)
    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return slugs + re.findall(r"^::: (.*)", text, re.M)


def run_snippets(page):
    if page.name == "README.md":
        # Its run is a whole epoch, of which one step will do.
        Trainer.__init__ = partialmethod(Trainer.__init__, fast_dev_run=True)
    module = sys.modules["snippets"] = types.ModuleType("snippets")
    for number, code in enumerate(snippets_of(page), 1):
        exec(compile(code, f"{page.name}, snippet {number}", "exec"), vars(module))
    if page.name == "tutorial.md":
        (command,) = re.findall(r"^lm-datamodules .*", page.read_text("utf-8"), re.M)
        sys.argv = shlex.split(command)
        runpy.run_module("lm_datamodules", run_name="__main__")


@pytest.mark.parametrize("page", OFFLINE, ids=lambda page: page.name)
def test_snippets_that_download_nothing(monkeypatch, page):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    finish([start(run_snippets, page)])


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets_of(p) and p not in OFFLINE], ids=lambda page: page.name
)
def test_snippets(hub, shared, page):
    finish([start(run_snippets, page)])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            assert anchor in anchors_of(linked)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: lm_datamodules\.(\w+)", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(lm_datamodules.__all__)
