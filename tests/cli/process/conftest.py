import pytest

from tests.cli.process.fake_children import FakeChildren


@pytest.fixture
def children(tmp_path, monkeypatch):
    return FakeChildren(tmp_path, monkeypatch)
