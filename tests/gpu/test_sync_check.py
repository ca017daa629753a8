"""The calls below wait, or do not, as torch's CUDA kernels and its indexing code have it."""

import pytest
import torch

from tests.gpu.sync_check import SyncCheck, SyncError

VALUES = torch.empty(4, 4, device="meta")
INDICES = torch.empty(4, dtype=torch.int64, device="meta")
MASK = torch.empty(4, dtype=torch.bool, device="meta")
HOST = torch.zeros(4, 4)
HOST_INDICES = torch.zeros(4, dtype=torch.int64)

WAITING = {
    "item": lambda: VALUES[0, 0].item(),
    "tolist": lambda: VALUES.tolist(),
    "condition": lambda: bool(MASK[0]),
    "bincount": lambda: torch.bincount(INDICES),
    "where": lambda: torch.where(MASK),
    "repeat_interleave": lambda: VALUES.repeat_interleave(INDICES, dim=0),
    "to": lambda: HOST.to("meta"),
    "tensor": lambda: torch.tensor([1], device="meta"),
    "new_tensor": lambda: VALUES.new_tensor([1]),
    "copy": lambda: VALUES.copy_(HOST),
    "copy that is not pinned": lambda: VALUES.copy_(HOST, non_blocking=True),
    "list index": lambda: VALUES[:, [0, 1]],
    "host index": lambda: VALUES[HOST_INDICES],
    "write through a mask": lambda: VALUES.__setitem__(MASK, VALUES[0]),
    "number through an index": lambda: VALUES.__setitem__(INDICES, 1.0),
    "grouped matmul on sm_80": lambda: torch._grouped_mm(VALUES.bfloat16(), VALUES.bfloat16()[None], INDICES),
}
NOT_WAITING = {
    "device index": lambda: VALUES[INDICES],
    "number through a mask": lambda: VALUES.__setitem__(MASK, 1.0),
    "number through a slice": lambda: VALUES.__setitem__(0, 1.0),
    "host scalar": lambda: VALUES * HOST[0, 0],
    "repeat_interleave": lambda: VALUES.repeat_interleave(2, dim=0),
    "repeat_interleave with a size": lambda: VALUES.repeat_interleave(INDICES, dim=0, output_size=8),
    "host work": lambda: HOST[[0]].tolist(),
}


@pytest.mark.parametrize("name", WAITING)
def test_a_call_that_waits_is_refused(name):
    with pytest.raises(SyncError), SyncCheck(80):
        WAITING[name]()


@pytest.mark.parametrize("name", NOT_WAITING)
def test_another_call_gives_what_it_gives_unchecked(name):
    with SyncCheck(80):
        checked = NOT_WAITING[name]()
    assert repr(checked) == repr(NOT_WAITING[name]())


def test_only_an_asynchronous_copy_of_pinned_memory_passes():
    check = SyncCheck(80)
    pinned = check.pin(torch.zeros(2, 4, 4))
    with check:
        pinned[1].copy_(VALUES, non_blocking=True)
        with pytest.raises(SyncError):
            pinned[1].copy_(VALUES)
