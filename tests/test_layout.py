"""Which packages may import which."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SERVICES = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]
# This module imports transformers' reply parser, which needs no torch, when it reads its first call.
DECLARED_TOOL_FORMAT = ROOT / "common/tokenbus_common/text/tool_formats/declared.py"


def imported_packages(folder, skipped_file=None):
    modules = []
    for file in set((ROOT / folder).rglob("*.py")) - {skipped_file}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("client", {"tokenbus"}),
        ("common", {"tokenbus_common"}),
        *((f"services/{name}", {"tokenbus_common", f"tokenbus_{name}"}) for name in SERVICES),
    ],
)
def test_no_service_imports_another(folder, allowed):
    assert {name for name in imported_packages(folder) if name.startswith("tokenbus")} == allowed


@pytest.mark.parametrize(
    "folder", ["cli", "client", "common", "services/gateway", "services/scheduler", "services/detokenizer"]
)
def test_the_light_services_import_neither_torch_nor_transformers(folder):
    assert not imported_packages(folder, skipped_file=DECLARED_TOOL_FORMAT) & {"torch", "transformers"}
