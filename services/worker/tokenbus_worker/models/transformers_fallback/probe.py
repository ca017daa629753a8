"""The check at start-up that borrowed code gives in packed steps what it gives for whole sequences by itself."""

import numpy as np
import torch

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.attention import Paged
from tokenbus_worker.models.transformers_fallback.model import TransformersModel

LENGTH = 8  # within one block
TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}


def check_against_eager(model: TransformersModel, loader: WeightLoader) -> None:
    """Attention runs on `reference`, whose cache rounds nothing. The kernels have a check of their own."""
    device, length = loader.device, min(LENGTH, loader.max_seq_len)
    oracle = ReferenceBackend(device, loader.backend.dtype)
    caches = [oracle.allocate_kv_cache(2, call.heads, "auto") for call in model.calls]
    memory = np.random.default_rng(0).integers(model.vocab_size, size=(2, length + 1), dtype=np.int32)
    memory[:, length] = 0, 1  # each sequence's block
    tokens, tables = device.upload(memory).split(length, dim=1)
    expected = torch.stack([model.eager_logits(each) for each in tokens])
    got, half = torch.zeros_like(expected), length // 2
    for computed, count in ((0, half), (half, length - half))[not half :]:
        packed = device.upload(pack_batch(*np.array([[0, 1], [computed] * 2, [count] * 2, [-1, -1], [0, 0]])))
        batch = Batch.from_packed(packed, 2 * count, 2, tokens, tables)
        hidden = model.hidden(batch, Paged(oracle, batch, model.calls, caches))
        got[batch.slots, batch.positions] = model.logits(hidden)
    masked = (got == expected) & (expected <= torch.finfo(torch.float16).min)  # tokens that the model rules out
    got, expected = got.masked_fill(masked, 0), expected.masked_fill(masked, 0)
    # The median, since rounding may send a few rows to other experts.
    error = float(((got - expected).norm(dim=2) / expected.norm(dim=2)).quantile(0.5, dim=1).max())
    if not error < TOLERANCE[loader.backend.dtype]:
        raise FatalError(f"over the paged cache, its logits differ by {error:.2%} from those of its own attention")
