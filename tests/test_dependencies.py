"""The versions that pyproject.toml allows, held against those that constraints.txt pins and the tests run on."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent


def by_name(lines):
    return {canonicalize_name(requirement.name): requirement.specifier for requirement in map(Requirement, lines)}


def version_of(specifiers, operator):
    (version,) = [Version(specifier.version) for specifier in specifiers if specifier.operator == operator]
    return version


ALLOWED = by_name(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
PINNED = by_name(line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#"))


def test_every_dependency_is_pinned_to_a_version_that_it_allows():
    for name, specifiers in ALLOWED.items():
        assert version_of(PINNED[name], "==") in specifiers, name


def test_the_lowest_transformers_is_the_minor_version_that_is_tested():
    """Minor versions differ in how they load a tokenizer, and so in the tokens of a prompt."""
    lowest = version_of(ALLOWED["transformers"], ">=")
    tested = version_of(PINNED["transformers"], "==")
    assert lowest.release[:2] == tested.release[:2]
