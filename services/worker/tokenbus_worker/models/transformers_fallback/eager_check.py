"""The start-up check that a transformers model gives the same logits in batched steps as with its eager attention."""

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import NO_ADAPTER, Batch, pack_batch
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.attention import PagedAttention
from tokenbus_worker.models.transformers_fallback.model import TransformersModel

NUM_SEQS = 2
SEQ_LEN = 8  # A sequence must fit in one block.
MAX_RELATIVE_ERROR = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}
# Where linear layers round their inputs, the least difference changes some roundings, and every layer adds more.
ROUNDED_PRODUCTS_ERROR = 1e-1
MASKED_LOGIT = torch.finfo(torch.float16).min  # A model forbids a token with a logit this low, or lower.


def check_against_eager(model: TransformersModel, loader: WeightLoader) -> None:
    """Refuse a model that cannot run in packed steps, for example because it mixes tokens outside attention."""
    seq_len = min(SEQ_LEN, loader.max_seq_len)
    # A row is a sequence's token ids followed by its block table, since a batch needs one row stride for both.
    slot_table = np.random.default_rng(0).integers(model.vocab_size, size=(NUM_SEQS, seq_len + 1), dtype=np.int32)
    slot_table[:, seq_len] = np.arange(NUM_SEQS)
    token_ids, block_tables = loader.device.upload(slot_table).split(seq_len, dim=1)

    expected = torch.stack([model.eager_logits(sequence) for sequence in token_ids])
    actual = _paged_logits(model, loader, token_ids, block_tables)
    error = _relative_error(actual, expected)
    backend = loader.backend
    max_error = MAX_RELATIVE_ERROR[backend.dtype] + (ROUNDED_PRODUCTS_ERROR if backend.rounds_products else 0)
    if not error < max_error:  # This form of the test also fails for a NaN.
        raise FatalError(f"over the paged cache, its logits differ by {error:.2%} from those of its own attention")


def _paged_logits(model: TransformersModel, loader: WeightLoader, token_ids: Tensor, block_tables: Tensor) -> Tensor:
    """[NUM_SEQS, seq_len, vocab_size], from a prefill of all sequences together in two chunks."""
    # The reference backend's KV cache rounds nothing. The attention kernels have a separate self-check.
    reference = ReferenceBackend(loader.device, loader.backend.dtype)
    kv_caches = [reference.allocate_kv_cache(NUM_SEQS, spec.heads, "auto") for spec in model.attention_specs]
    seq_len = token_ids.shape[1]
    logits = torch.zeros(NUM_SEQS, seq_len, model.vocab_size, dtype=torch.float32, device=token_ids.device)
    for chunk in (range(seq_len // 2), range(seq_len // 2, seq_len)):
        if not chunk:
            continue
        slots = np.arange(NUM_SEQS)
        num_computed_tokens = np.full(NUM_SEQS, chunk.start)
        num_scheduled_tokens = np.full(NUM_SEQS, len(chunk))
        adapter_indices = np.full(NUM_SEQS, NO_ADAPTER)
        state_slots = np.full(NUM_SEQS, 0)
        packed = pack_batch(slots, num_computed_tokens, num_scheduled_tokens, adapter_indices, state_slots)
        num_tokens = NUM_SEQS * len(chunk)
        batch = Batch.from_packed(loader.device.upload(packed), num_tokens, NUM_SEQS, token_ids, block_tables)
        hidden_states = model.run_base_model(batch, PagedAttention(reference, batch, model.attention_specs, kv_caches))
        logits[batch.slots, batch.positions] = model.logits(hidden_states)
    return logits


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error of a sequence, which is the median over its tokens."""
    is_masked = (actual == expected) & (expected <= MASKED_LOGIT)
    actual = actual.masked_fill(is_masked, 0)
    expected = expected.masked_fill(is_masked, 0)
    token_errors = (actual - expected).norm(dim=2) / expected.norm(dim=2)
    # The median ignores the few tokens that a rounding error sends to other experts.
    return float(token_errors.quantile(0.5, dim=1).max())
