"""Workers, which start while the supervisor still reads the model."""

import threading

import psutil
import pytest

from tests.model_info import WELCOME
from tests.servers import until
from tokenbus_cli.fleet import generation
from tokenbus_cli.fleet.model_reading import ModelReading
from tokenbus_common.errors import FatalError


def test_an_early_worker_is_kept_and_the_scheduler_joins_it(children, monkeypatch):
    is_read = threading.Event()
    monkeypatch.setattr(generation, "read_model", lambda *_, **__: is_read.wait() and ModelReading(WELCOME, 0))
    with children.supervise(["worker", "scheduler"], "beat()"):
        until(lambda: children.num_starts("worker"))
        assert not children.num_starts("scheduler")
        is_read.set()
        until(children.announced.is_set)
    assert (children.num_starts("worker"), children.num_starts("scheduler")) == (1, 1)


def test_a_model_that_cannot_be_read_leaves_no_child(children, monkeypatch):
    def read_model(*_, **__):
        until(lambda: children.num_starts("worker"))
        raise FatalError("no such model")

    others = set(psutil.Process().children())
    monkeypatch.setattr(generation, "read_model", read_model)
    with (
        children.supervise(["worker", "scheduler"], "beat(ready=False)") as running,
        pytest.raises(FatalError, match=r"^no such model$"),
    ):
        running.result(45)
    assert set(psutil.Process().children()) <= others
