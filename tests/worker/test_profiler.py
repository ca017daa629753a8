"""How a trace is cut into parts, and how it ends."""

import gzip
import json

import pytest
import torch

from tokenbus_common.protocol.control import HUB, ExtendTimeout
from tokenbus_common.protocol.operator import Profile
from tokenbus_common.settings import SharedSettings
from tokenbus_worker.profiler import Profiler
from tokenbus_worker.startup.dummy_steps import dummy_steps

STEP, _ = dummy_steps([4, 3], vocab_size=10, num_blocks=2)
SHORT_TIMEOUT = SharedSettings.model_construct(member_timeout=0)  # every step ends a part
LONG_TIMEOUT = SharedSettings(member_timeout=3600)  # no step does


@pytest.fixture
def profiler():
    profiler = Profiler(torch.device("cpu"))
    yield profiler
    profiler.discard()


def run_steps(profiler, num_steps, now=0):
    """Returns the parts of the trace that were sent."""
    parts = []
    for _ in range(num_steps):
        with profiler.record_step(STEP):
            torch.ones(2).sum()
        parts += [message for receiver, message in profiler.tick(now) if receiver != HUB]
    return parts


def is_recording():
    return torch.autograd._profiler_enabled()


def test_steps_that_are_long_for_the_member_timeout_are_sent_in_parts(profiler):
    profiler.start("operator", Profile(steps=2, seconds=9), SHORT_TIMEOUT, now=0)
    parts = run_steps(profiler, 3)
    assert [(part.steps, part.last) for part in parts] == [(1, False), (1, True)]
    events = json.loads(gzip.decompress(parts[1].gzipped))["traceEvents"]
    assert {"step 0: 2 sequences, 5 tokens", "aten::sum"} <= {event["name"] for event in events}


@pytest.mark.parametrize("num_steps", [0, 1])
def test_the_deadline_ends_a_trace_with_the_steps_so_far(profiler, num_steps):
    profiler.start("operator", Profile(steps=5, seconds=9), LONG_TIMEOUT, now=0)
    assert run_steps(profiler, num_steps, now=8) == []
    (_, part), timeout_reset = profiler.tick(now=9)
    assert part.steps == num_steps
    assert part.last
    assert timeout_reset == (HUB, ExtendTimeout(seconds=0))
    assert run_steps(profiler, 1, now=10) == []
    assert not is_recording()


def test_a_later_operator_takes_over_and_only_that_one_can_cancel(profiler):
    profiler.start("first", Profile(steps=5, seconds=9), LONG_TIMEOUT, now=0)
    run_steps(profiler, 1)
    (receiver, part), extension = profiler.start("second", Profile(steps=5, seconds=9), LONG_TIMEOUT, now=0)
    assert receiver == "first"
    assert "took over" in part.failure
    assert extension == (HUB, ExtendTimeout(seconds=LONG_TIMEOUT.step_timeout))

    run_steps(profiler, 1)
    profiler.cancel("first")
    assert is_recording()
    profiler.cancel("second")
    assert not is_recording()


def test_a_trace_that_is_too_large_ends_with_the_reason(profiler, monkeypatch):
    monkeypatch.setattr("tokenbus_worker.profiler.MAX_PART_BYTES", 1)
    profiler.start("operator", Profile(steps=5, seconds=9), SHORT_TIMEOUT, now=0)
    [part] = run_steps(profiler, 2)
    assert "too much" in part.failure
