"""The docs' links lead somewhere, and the architecture page's map of the code is true."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ARCHITECTURE = ROOT / "docs/architecture.md"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def local_links(page):
    without_code = re.sub(r"`[^`\n]+`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code) if "://" not in link]


def defined_names(file):
    """Functions, classes, and methods as `Class.method`."""
    names = set()
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        if isinstance(node, ast.ClassDef):
            names |= {f"{node.name}.{member.name}" for member in node.body if isinstance(member, ast.FunctionDef)}
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_its_heading(page):
    for link in local_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_each_name_in_the_map_of_the_code_is_defined_in_its_file():
    rows = re.findall(r"\| `([\w.]+)` \| \[.+\]\((.+\.py)\) \|", ARCHITECTURE.read_text())
    assert rows
    for name, path in rows:
        assert name in defined_names(ARCHITECTURE.parent / path), name
