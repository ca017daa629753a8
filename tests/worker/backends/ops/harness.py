"""Inputs for the tests that hold each operation of each backend against `reference`, which runs on the CPU in fp32."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.devices import open_device
from tokenbus_worker.weights.quantization.weight import CODE_BITS, SUPER_BLOCK_SIZE, QuantizedWeight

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


def random_weight(weight_type, out_features, in_features, group_size=None, permuted=False, params="zeros"):
    """`weight_type` is a torch dtype or a QuantType. A permuted weight has a further group, of padding.

    `params` is one of PARAMS, and says how the groups' parameters are stored.
    """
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
    num_levels = 1 << CODE_BITS[weight_type]
    codes = torch.randint(num_levels, shape).byte()
    weight = QuantizedWeight(weight_type, codes, (scales / num_levels).half(), None, in_features, input_perm)
    return replace(weight, **PARAMS[params](weight))


def _like_scales(weight, low, high):
    return torch.empty(weight.scales.shape).uniform_(low, high)


def _super_scales(weight):
    out_features, num_columns = weight.qweight.shape
    return (torch.rand(out_features, -(-num_columns // SUPER_BLOCK_SIZE)) / 1000).half()


PARAMS = {
    "zeros": lambda w: {"zeros": _like_scales(w, 0, 1 << CODE_BITS[w.quant_type]).half()},
    "scales": lambda w: {},
    "mins": lambda w: {"mins": _like_scales(w, -1, 1).half()},
    "fp32 scales": lambda w: {"scales": _like_scales(w, -1, 1)},
    "fp32 mins": lambda w: {"scales": w.scales.float(), "mins": _like_scales(w, -1, 1)},
    "e8m0 scales": lambda w: {"scales": _like_scales(w, 120, 130).byte().view(torch.float8_e8m0fnu)},
    "super scales": lambda w: {"scales": _like_scales(w, -128, 128).char(), "super_scales": _super_scales(w)},
    "super mins": lambda w: {
        "scales": _like_scales(w, 0, 64).char(),
        "super_scales": _super_scales(w),
        "mins": _like_scales(w, 0, 64).char(),
        "super_mins": _super_scales(w),
    },
}
# (quant_type, group_size, params): GGUF's types, and what they become when a super-block is cut.
QUANTIZED_FORMS = [
    ("int2", 16, "super mins"),
    ("int3", 16, "super scales"),
    ("int4", 32, "scales"),
    ("int4", 32, "mins"),
    ("int4", 32, "super mins"),
    ("int4", 16, "fp32 mins"),
    ("int5", 32, "scales"),
    ("int5", 32, "super mins"),
    ("int6", 16, "super scales"),
    ("int6", 16, "fp32 scales"),
    ("int8", 32, "scales"),
    ("iq4_nl", 32, "scales"),
    ("iq4_nl", 32, "super scales"),
    ("fp4", 32, "e8m0 scales"),
    ("fp4", 16, "fp32 scales"),
]
