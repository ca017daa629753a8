import gzip
import json

import pytest
import torch

from tokenbus_common.protocol.control import HUB, ExtendTimeout
from tokenbus_common.protocol.operator import Profile
from tokenbus_common.settings import SharedSettings
from tokenbus_worker.profiler import Profiler
from tokenbus_worker.startup.warmup import dummy_steps

STEP = next(dummy_steps([4, 3], 10, 2))
HASTY, PATIENT = SharedSettings.model_construct(member_timeout=0), SharedSettings(member_timeout=3600)


@pytest.fixture
def profiler():
    profiler = Profiler(torch.device("cpu"))
    yield profiler
    profiler.drop()


def step(profiler, now=0):
    with profiler.watching(STEP):
        torch.ones(2).sum()
    return [part for receiver, part in profiler.tick(now) if receiver != HUB]


def test_steps_that_are_long_for_the_member_timeout_go_in_parts(profiler):
    profiler.begin("operator", Profile(steps=2, seconds=9), HASTY, 0)
    parts = [part for _ in range(3) for part in step(profiler)]
    assert [(part.steps, part.last) for part in parts] == [(1, False), (1, True)]
    names = {event["name"] for event in json.loads(gzip.decompress(parts[1].gzipped))["traceEvents"]}
    assert {"step 0: 2 sequences, 5 tokens", "aten::sum"} <= names


@pytest.mark.parametrize("steps", [0, 1])
def test_the_deadline_ends_a_trace_with_what_it_has(profiler, steps):
    profiler.begin("operator", Profile(steps=5, seconds=9), PATIENT, 0)
    assert not [part for _ in range(steps) for part in step(profiler, 8)]
    (_, part), revoked = profiler.tick(9)
    assert (part.steps, part.last, revoked) == (steps, True, (HUB, ExtendTimeout(seconds=0)))
    assert (step(profiler, 10), torch.autograd._profiler_enabled()) == ([], False)


def test_a_later_operator_takes_over_and_only_that_one_can_cancel(profiler):
    profiler.begin("first", Profile(steps=5, seconds=9), PATIENT, 0)
    step(profiler)
    (receiver, news), excuse = profiler.begin("second", Profile(steps=5, seconds=9), PATIENT, 0)
    assert (receiver, "took over" in news.failure) == ("first", True)
    assert excuse == (HUB, ExtendTimeout(seconds=PATIENT.step_timeout))
    step(profiler)
    for operator, recording in (("first", True), ("second", False)):
        profiler.cancel(operator)
        assert torch.autograd._profiler_enabled() == recording


def test_a_trace_that_is_too_large_ends_with_the_reason(profiler, monkeypatch):
    monkeypatch.setattr("tokenbus_worker.profiler.MAX_PART_BYTES", 1)
    profiler.begin("operator", Profile(steps=5, seconds=9), HASTY, 0)
    assert ["too much" in part.failure for part in step(profiler) + step(profiler)] == [True]
