"""Which packages may import which."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SERVICES = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]


def imported_packages(folder):
    modules = []
    for file in (ROOT / folder).rglob("*.py"):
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
    assert not imported_packages(folder) & {"torch", "transformers"}
