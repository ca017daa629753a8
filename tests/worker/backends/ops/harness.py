"""Inputs for the tests that hold each operation of each backend against `reference`, which runs on the CPU in fp32."""

import numpy as np
import torch
import torch.nn.functional as F

from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.devices import open_device
from tokenbus_worker.weights.quantization.weight import QuantizedWeight

HAS_GPU = torch.cuda.is_available()
NUM_SLOTS = 4
NUM_STATE_SLOTS = NUM_SLOTS + 1
MAX_SEQ_LEN = 1024
SLOT_WIDTH = MAX_SEQ_LEN + 64  # a slot's token ids, and then its block table


class Harness:
    """A backend, and the means to bring a test's inputs to its device."""

    def __init__(self, backend, torch_device):
        self.backend = backend
        self.torch_device = torch_device
        self.is_interpreted = backend.name == "triton" and not HAS_GPU  # and so too slow for long inputs

    def activations(self, tensor, margin=3):
        """A strided view in the backend's dtype, between columns of NaN that must not reach any result."""
        if tensor is None:
            return None
        padded = F.pad(tensor, (margin, margin), value=torch.nan).to(self.torch_device, self.backend.dtype)
        return padded[:, margin : margin + tensor.shape[1]]

    def to_device(self, tensor):
        """A copy that keeps its dtype."""
        return None if tensor is None else tensor.to(self.torch_device, copy=True)

    def batch(self, num_computed_tokens, num_scheduled_tokens, slot_table=None):
        """Sequence i has slot i and state slot NUM_SLOTS - i."""
        num_seqs = len(num_scheduled_tokens)
        slots = np.arange(num_seqs)
        no_adapters = np.full_like(slots, -1)
        state_slots = NUM_SLOTS - slots
        packed = pack_batch(
            slots, np.array(num_computed_tokens[:num_seqs]), np.array(num_scheduled_tokens), no_adapters, state_slots
        )
        slot_table = self.to_device(empty_slot_table() if slot_table is None else slot_table)
        token_ids = slot_table[:, :MAX_SEQ_LEN]
        block_tables = slot_table[:, MAX_SEQ_LEN:]
        packed = self.to_device(torch.from_numpy(packed))
        return Batch.from_packed(packed, sum(num_scheduled_tokens), num_seqs, token_ids, block_tables)


def cpu_device(num_threads=2):
    return open_device(WorkerSettings(device="cpu", threads=num_threads))


def empty_slot_table():
    return torch.zeros(NUM_SLOTS, SLOT_WIDTH, dtype=torch.int32)


def randn(*shape):
    """fp32 values that are exact in every dtype."""
    return torch.randn(shape).bfloat16().float()


def random_weight(weight_type, out_features, in_features, group_size=None, permuted=False):
    """`weight_type` is a torch dtype or a QuantType. A permuted weight has a further group, of padding."""
    if isinstance(weight_type, torch.dtype):
        return randn(out_features, in_features).to(weight_type)

    num_groups = -(-in_features // group_size)
    if permuted:
        num_groups += 1
    num_columns = num_groups * group_size
    shape = (out_features, num_columns)
    scales = torch.rand(out_features, num_groups) + 0.1
    input_perm = None
    if permuted:
        num_padding_columns = num_columns - in_features
        input_perm = (torch.randperm(num_columns) - num_padding_columns).clamp(min=-1).int()

    if weight_type == "fp8":
        codes = torch.randint(127, shape) + 128 * torch.randint(2, shape)  # all but the two NaNs
        return QuantizedWeight(weight_type, codes.byte(), scales / 100, None, in_features, input_perm)
    num_levels = {"int4": 16, "int8": 256}[weight_type]
    zeros = (torch.rand(out_features, num_groups) * num_levels).half()
    codes = torch.randint(num_levels, shape)
    return QuantizedWeight(weight_type, codes.byte(), (scales / num_levels).half(), zeros, in_features, input_perm)
