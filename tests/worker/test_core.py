"""What a worker does when a step goes wrong."""

import pytest
import torch

from tests.models import TINY
from tests.worker.workers import NUM_BLOCKS, new_worker, start, welcome_for
from tokenbus_common.bus.connection import BlamelessRejoinError, ConnectionLostError
from tokenbus_common.protocol.control import HUB
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.startup.dummy_steps import dummy_steps


def prefill_and_decode(num_prefill_tokens):
    return dummy_steps([num_prefill_tokens + 1], vocab_size=TINY["vocab_size"], num_blocks=NUM_BLOCKS)


def run_out_of_memory(worker, num_tokens, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    prefill, _ = prefill_and_decode(num_tokens)
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "activate", raise_out_of_memory)
        worker.receive(HUB, prefill, now=0)
        with pytest.raises(ConnectionLostError, match="out of memory") as raised:
            worker.tick(now=0)
    worker.reset(now=0)
    return raised.value


def test_after_running_out_of_memory_a_worker_rejoins_with_smaller_steps(tiny_model, monkeypatch):
    worker = new_worker()
    start(worker, welcome_for(tiny_model))
    assert isinstance(run_out_of_memory(worker, num_tokens=100, monkeypatch=monkeypatch), BlamelessRejoinError)
    capacity = start(worker, welcome_for(tiny_model)).capacity
    assert capacity.initial_batch_tokens == 50
    assert capacity.max_batch_tokens == 256

    prefill, _ = prefill_and_decode(50)
    worker.receive(HUB, prefill, now=0)
    [(_, result)] = worker.tick(now=0)
    assert result.number == 0


def test_a_small_step_that_runs_out_of_memory_counts_as_a_crash_and_leaves_the_budget(tiny_model, monkeypatch):
    worker = new_worker()
    start(worker, welcome_for(tiny_model))
    assert not isinstance(run_out_of_memory(worker, num_tokens=2, monkeypatch=monkeypatch), BlamelessRejoinError)
    capacity = start(worker, welcome_for(tiny_model)).capacity
    assert capacity.initial_batch_tokens >= capacity.max_batch_tokens


def test_a_gap_in_the_step_numbers_drops_the_connection(tiny_model):
    worker = new_worker()
    start(worker, welcome_for(tiny_model))
    _, decode = prefill_and_decode(4)
    with pytest.raises(ConnectionLostError, match="step 1 came where 0 was due"):
        worker.receive(HUB, decode, now=0)
