"""The fit of a group's step time, against the line that made the times."""

import random

import pytest

from tokenbus_scheduler.planner.step_time import StepTime, StepTimeModel

GPU = StepTime(seconds_per_step=0.008, seconds_per_token=0.00003)
CPU = StepTime(seconds_per_step=0.007, seconds_per_token=0.0008)


def record(model, line, step_sizes, noise=0.0):
    rng = random.Random(0)
    for num_tokens in step_sizes:
        seconds = line.seconds_per_step + line.seconds_per_token * num_tokens
        model.record(num_tokens, seconds * rng.uniform(1 - noise, 1 + noise))
    return model


@pytest.mark.parametrize("line", [GPU, CPU])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_the_line_is_found_through_noise_and_outlasts_a_run_of_equal_steps(line, batch_size):
    model = record(StepTimeModel(), line, [batch_size, batch_size + 500] * 8 + [batch_size] * 1000, noise=0.05)
    assert model.fit() == pytest.approx(line, rel=0.2)


def test_one_stalled_prefill_does_not_change_the_slope():
    model = record(StepTimeModel(), GPU, [1, 200, 1, 200, 1])
    model.record(200, seconds=5)
    record(model, GPU, [1] * 100)
    assert model.fit() == pytest.approx(GPU, rel=0.01)


def test_the_fit_follows_a_group_that_becomes_slower():
    model = record(StepTimeModel(), GPU, [1, 200] * 50)
    record(model, CPU, [1, 200] * 50)
    assert model.fit() == pytest.approx(CPU, rel=0.01)


@pytest.mark.parametrize("seconds_of_large_steps", [0.001, 100])
def test_times_that_fit_no_such_line_give_no_negative_term(seconds_of_large_steps):
    model = StepTimeModel()
    for _ in range(10):
        model.record(100, 0.01)
        model.record(200, seconds_of_large_steps)
    assert model.fit().seconds_per_step >= 0
    assert model.fit().seconds_per_token > 0
