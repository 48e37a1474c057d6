"""The manual's code runs, and its links lead somewhere."""

import ast
import re
from importlib.util import find_spec

import pytest

import fastbp as fb

from .processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def program_in(page):
    """The page with all but its Python blocks blanked, so that a traceback gives the page's line numbers."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```)", page.read_text())
    return "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


def libraries_in(program):
    for node in ast.walk(ast.parse(program)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


RUNNABLE = [page for page in PAGES if page.name != "cuda.md" and program_in(page).strip()]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order(page, tmp_path):
    program = program_in(page)
    if missing := {name for name in libraries_in(program) if not find_spec(name)}:
        pytest.skip(f"needs {', '.join(sorted(missing))}")
    (tmp_path / "page.py").write_text(program + "print('reached the end')\n")
    assert run_python("page.py", cwd=tmp_path).endswith("reached the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    targets = re.findall(r"\]\(([^)#:]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_names_everything_public():
    manual = "".join(page.read_text() for page in PAGES)
    names = [*fb.__all__, *(name for kind in (fb.Network, fb.Trainer) for name in vars(kind) if name[0] != "_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []
