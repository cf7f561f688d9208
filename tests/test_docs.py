"""The docs' examples run, and their links lead somewhere."""

import os
import re

import pytest

import ckptmgr
from tests.support.processes import run_process
from tests.support.training import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _run(page, folder):
    os.chdir(folder)
    names = {"__name__": "__main__"}
    for number, example in enumerate(examples_of(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), names)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    assert run_process(_run, page, tmp_path) is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (path, anchor)


def test_the_readme_lists_every_page_and_the_reference_every_public_name():
    readme, reference = PAGES[0].read_text(), (ROOT / "docs/api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
    assert [name for name in ckptmgr.__all__ if not re.search(rf"`{name}\b", reference)] == []
