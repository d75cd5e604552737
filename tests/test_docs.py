"""Every docstring example, and every Python block of the README and docs/, runs."""

import contextlib
import inspect
import io
import re
from pathlib import Path

import numpy as np
import pytest

import pysoftmax as ps

from helpers import run_docstring

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted(ROOT.glob("docs/*.md")),
]
PUBLIC = [getattr(ps, name) for name in ps.__all__]
for cls in (ps.Sampler, ps.KVCache):
    PUBLIC += [getattr(m, "fget", m) for name, m in inspect.getmembers(cls) if name[0] != "_"]


@pytest.mark.parametrize("function", PUBLIC)
def test_docstring(function):
    run_docstring(function, np=np, ps=ps)


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)


def programs_of(page):
    """A page's blocks run in turn, but the README's each stand alone."""
    blocks = blocks_of(page)
    for code in blocks if page.name == "README.md" else filter(None, ["".join(blocks)]):
        marks = [pytest.mark.models] * bool(re.search(r"from_pretrained|pipeline\(", code))
        yield pytest.param(code, marks=marks, id=page.name)


@pytest.mark.parametrize("code", [code for page in PAGES for code in programs_of(page)])
def test_code_in_page(code):
    """A comment after a print is what it prints."""
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.M):
        pytest.importorskip(module)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)", code, re.M)
    assert promised
    assert printed.getvalue().splitlines() == promised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w ]", "", h).lower().replace(" ", "-") for h in headings]
