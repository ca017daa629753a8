import importlib
import sys

import pytest

from tokenbus_common.imports import hidden_module


def test_a_module_is_hidden_only_within_the_block(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with hidden_module("colorsys"), pytest.raises(ImportError):
        importlib.import_module("colorsys")
    module = importlib.import_module("colorsys")
    with hidden_module("colorsys"):
        assert importlib.import_module("colorsys") is module
    assert sys.modules["colorsys"] is module
