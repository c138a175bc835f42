"""The manual's code runs, and its links and names are real."""

import ast
import re
from itertools import pairwise
from pathlib import Path

import pytest

import trainlib

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page):
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(code_of(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
    assert any("trainlib" in getattr(value, "__module__", "") for value in namespace.values())


def test_the_readme_links_to_every_page_and_to_nothing_else_missing():
    links = set(re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[0].read_text("utf-8")))
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= links


def test_the_manual_covers_every_option_and_public_name():
    options, reference = ((ROOT / "docs" / n).read_text("utf-8") for n in ("training.md", "api.md"))
    assert [n for n in trainlib.TrainOptions.__annotations__ if f"`{n}`" not in options] == []
    assert [n for n in trainlib.__all__ if f"::: trainlib.{n}\n" not in reference] == []


def test_every_class_says_what_it_is_for():
    unexplained = [
        f"{path.name}: {node.name}"
        for path in (ROOT / "trainlib").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert unexplained == []


def test_every_option_has_a_docstring_for_the_editor_and_the_reference():
    explained = set()
    for node in ast.parse((ROOT / "trainlib" / "options.py").read_text("utf-8")).body:
        if isinstance(node, ast.ClassDef) and node.name in ("DataOptions", "TrainOptions"):
            for field, after in pairwise(node.body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    explained.add(field.target.id)
    assert explained == set(trainlib.TrainOptions.__annotations__)
