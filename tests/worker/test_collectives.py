"""A group's use of NCCL, with torch.distributed replaced."""

import os
from unittest import mock

import pytest
import torch

from tokenbus_common.bus.connection import ConnectionLostError
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import RankSettings
from tokenbus_worker import distributed
from tokenbus_worker.distributed import MAX_FAILED_RENDEZVOUS, ParallelGroup

CPU = torch.device("cpu")


@pytest.fixture
def dist(monkeypatch):
    monkeypatch.setattr(distributed, "dist", mock.Mock())
    with mock.patch.dict(os.environ):
        yield distributed.dist


def nccl_group(world_size=2, is_deterministic=False):
    return ParallelGroup(RankSettings(rank=1, world_size=world_size), "nccl", is_deterministic)


def test_a_timeout_does_not_end_the_surviving_ranks(dist):
    nccl_group()
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"


def test_a_lasting_error_in_the_set_up_ends_the_worker_with_its_cause(dist):
    group = nccl_group()

    def fail_all_but_once():
        dist.all_reduce.side_effect = RuntimeError("NCCL error\nLast error:\nDuplicate GPU detected")
        for _ in range(MAX_FAILED_RENDEZVOUS - 1):
            with pytest.raises(ConnectionLostError):
                group.init("", 1, CPU)

    fail_all_but_once()
    dist.all_reduce.side_effect = None
    group.init("", 1, CPU)
    fail_all_but_once()
    with pytest.raises(FatalError, match="Duplicate GPU detected"):
        group.init("", 1, CPU)


def test_a_deterministic_sum_goes_in_the_order_of_the_ranks(dist):
    def all_gather(gathered, _):
        for tensor, value in zip(gathered, [1e8, -1e8, 1.0], strict=True):  # any other order loses the 1
            tensor.fill_(value)

    dist.all_gather.side_effect = all_gather
    group = nccl_group(world_size=3, is_deterministic=True)
    group.init("", 1, CPU)
    assert group.all_reduce(torch.zeros(1, 1)).item() == 1
