import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SERVICES = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]


def imports(folder):
    nodes = [node for file in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {
        name.partition(".")[0] for name in names + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    }


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("client", {"tokenbus"}),
        ("common", {"tokenbus_common"}),
        *((f"services/{name}", {"tokenbus_common", f"tokenbus_{name}"}) for name in SERVICES),
    ],
)
def test_no_service_imports_another(folder, allowed):
    assert {name for name in imports(folder) if name.startswith("tokenbus")} == allowed


@pytest.mark.parametrize(
    "folder", ["cli", "client", "common", "services/gateway", "services/scheduler", "services/detokenizer"]
)
def test_the_light_parts_stay_light(folder):
    assert not imports(folder) & {"torch", "transformers"}
