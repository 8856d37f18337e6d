"""Every Python snippet in the manual runs, and every link in it leads somewhere."""

import re
import sys
import types
from functools import partialmethod
from pathlib import Path

import pytest
from lightning import Trainer

from support.processes import finish, start

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_snippets(page):
    if page.name == "README.md":
        # Its run is a whole epoch, of which one step will do.
        Trainer.__init__ = partialmethod(Trainer.__init__, fast_dev_run=True)
    module = sys.modules["snippets"] = types.ModuleType("snippets")
    for number, code in enumerate(snippets_of(page), 1):
        exec(compile(code, f"{page.name}, snippet {number}", "exec"), vars(module))


@pytest.mark.parametrize("page", [*filter(snippets_of, PAGES)], ids=lambda page: page.name)
def test_snippets(hub, shared, page):
    finish([start(run_snippets, page)])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
