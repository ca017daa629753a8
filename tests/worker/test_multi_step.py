"""A worker goes on decoding by itself, and stops when the scheduler must hear of it or has something new."""

import math

import pytest

from tests.models import FAMILY_SETTINGS, save_tiny_model
from tests.worker.steps import make_step, new_sequence
from tests.worker.workers import new_worker, start, start_new_worker, welcome_for
from tokenbus_common.protocol.control import HUB


def run_until_idle(worker):
    results = []
    while worker.poll_timeout() < math.inf:
        results += [result for _, result in worker.tick(now=0)]
    return results


def prefilled_worker(folder, stop_token_ids=()):
    worker = new_worker(speculate=0)
    start(worker, welcome_for(folder))
    sequence = new_sequence(0, [1, 2, 3], stop_token_ids, seed=1, logprobs=2, frequency_penalty=2)
    worker.receive(HUB, make_step({0: 3}, [sequence]), now=0)
    run_until_idle(worker)
    return worker


def send_decode(worker, number, max_steps=1, num_lookahead_tokens=0):
    fields = {"number": number, "max_steps": max_steps, "num_lookahead_tokens": {0: num_lookahead_tokens}}
    worker.receive(HUB, make_step({0: 1}).model_copy(update=fields), now=0)


@pytest.fixture(scope="module")
def single_steps(tiny_model):
    worker = prefilled_worker(tiny_model)
    for number in range(1, 7):
        send_decode(worker, number)
    return run_until_idle(worker)


@pytest.mark.parametrize(("max_steps", "num_lookahead_tokens", "num_steps"), [(4, 3, 4), (4, 9, 4), (6, 2, 3)])
def test_a_multi_step_gives_what_single_steps_give(
    tiny_model, single_steps, max_steps, num_lookahead_tokens, num_steps
):
    worker = prefilled_worker(tiny_model)
    send_decode(worker, 1, max_steps, num_lookahead_tokens)
    (result,) = run_until_idle(worker)
    assert result.num_steps == num_steps
    assert result.token_ids == [single.token_ids[0] for single in single_steps[:num_steps]]
    assert result.logprobs == {row: single.logprobs[0] for row, single in enumerate(single_steps[:num_steps])}


def test_a_stop_token_ends_a_multi_step(tiny_model, single_steps):
    worker = prefilled_worker(tiny_model, stop_token_ids=single_steps[1].token_ids)
    send_decode(worker, 1, max_steps=5, num_lookahead_tokens=4)
    (result,) = run_until_idle(worker)
    assert result.num_steps == 2
    assert result.stopped_ids == [0]


def test_the_next_step_cuts_a_multi_step_short(tiny_model, single_steps):
    worker = prefilled_worker(tiny_model)
    send_decode(worker, 1, max_steps=5, num_lookahead_tokens=4)
    assert worker.tick(now=0) == worker.tick(now=0) == []
    send_decode(worker, 2)
    cut_short, following = run_until_idle(worker)
    assert cut_short.num_steps == 2
    assert following.token_ids == single_steps[2].token_ids


def test_a_hybrid_model_has_no_multi_steps(tiny_model, tmp_path):
    hybrid_model = save_tiny_model(tmp_path, "lfm2", **FAMILY_SETTINGS["lfm2"])
    assert start_new_worker(hybrid_model).capacity.multi_step_seconds == 0
    assert start_new_worker(tiny_model, multi_step_time=0.2).capacity.multi_step_seconds == 0.2
