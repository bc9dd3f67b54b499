"""The manual's code runs, and its links lead somewhere."""

import re

import pytest
from support.jobs import ROOT, backend_for, python

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_python_blocks(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    # Each rank gets a folder of its own, since some blocks write files.
    own_folder = "import os, tempfile; os.chdir(tempfile.mkdtemp(dir=os.getcwd()))"
    script = f"{own_folder}\nfor block in {blocks!r}: exec(block, {{}})\nprint('ran')"
    assert python("-c", script, ranks=2, cwd=tmp_path, environment=backend_for(page)).stdout.count("ran") >= 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[page], flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
