"""An encoder on tokenbus's own kernels: BERT, or a decoder family. A step's tokens are one batch, with no padding."""

import numpy as np
from torch import Tensor

from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence
from tokenbus_worker.arithmetic import cdiv, round_up
from tokenbus_worker.backends.batch import NO_ADAPTER, Batch, pack_batch
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.layers.interface import CacheSizes
from tokenbus_worker.models.bert import Bert
from tokenbus_worker.models.interface import Model
from tokenbus_worker.runner.embedding.runner import token_type_ids

TABLE_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer or a stride of another alignment.


class NativeEncoder:
    """Attention works on a KV cache, so the model has one that holds a step. It grows geometrically."""

    def __init__(self, model: Bert | Model, hidden_size: int, device: Device) -> None:
        self.hidden_size = hidden_size
        self._model = model
        self._device = device
        self._cache_sizes = CacheSizes(num_blocks=0, num_window_blocks=0, num_state_slots=0)

    def __call__(self, sequences: list[NewSequence]) -> list[Tensor]:
        batch = self._build_batch(sequences)
        lengths = [len(sequence.token_ids) for sequence in sequences]
        model = self._model
        if not isinstance(model, Bert):
            return list(model(batch).float().split(lengths))

        positions = np.concatenate([model.position_ids(sequence.token_ids) for sequence in sequences])
        token_types = np.concatenate([token_type_ids(sequence) for sequence in sequences])
        hidden_states = model(batch, self._upload(positions), self._upload(token_types))
        if model.classifier:
            first_rows = batch.query_start_loc[:-1]
            return list(model.classifier(hidden_states.index_select(0, first_rows)))
        return list(hidden_states.float().split(lengths))

    def _build_batch(self, sequences: list[NewSequence]) -> Batch:
        """Sequence i has slot i and state slot i, and the blocks after those of sequence i - 1."""
        lengths = np.array([len(sequence.token_ids) for sequence in sequences])
        max_len = round_up(int(lengths.max()), TABLE_ALIGNMENT)
        max_num_blocks = round_up(cdiv(max_len, BLOCK_SIZE), TABLE_ALIGNMENT)
        table = np.zeros((len(sequences), max_len + max_num_blocks), np.int32)  # [token ids | block table]
        num_blocks = 0
        for row, sequence in zip(table, sequences, strict=True):
            blocks = range(num_blocks, num_blocks + cdiv(len(sequence.token_ids), BLOCK_SIZE))
            row[: len(sequence.token_ids)] = sequence.token_ids
            row[max_len : max_len + len(blocks)] = blocks
            num_blocks = blocks.stop
        self._reserve_cache(num_blocks, num_seqs=len(sequences))

        slots = np.arange(len(sequences))
        packed = pack_batch(slots, np.zeros_like(slots), lengths, np.full_like(slots, NO_ADAPTER), state_slots=slots)
        token_ids, block_tables = self._device.upload(table).tensor_split([max_len], dim=1)
        return Batch.from_packed(self._device.upload(packed), int(lengths.sum()), len(slots), token_ids, block_tables)

    def _reserve_cache(self, num_blocks: int, num_seqs: int) -> None:
        sizes = self._cache_sizes
        if num_blocks > sizes.num_blocks or num_seqs > sizes.num_state_slots:
            num_blocks = _grown(sizes.num_blocks, needed=num_blocks)
            num_state_slots = _grown(sizes.num_state_slots, needed=num_seqs)
            self._cache_sizes = CacheSizes(num_blocks, num_blocks, num_state_slots)
            self._model.allocate(self._cache_sizes)

    def _upload(self, values: np.ndarray) -> Tensor:
        return self._device.upload(values.astype(np.int32))


def _grown(size: int, needed: int) -> int:
    """A size that must grow at least doubles, so that ever larger steps cause few allocations."""
    return size if needed <= size else max(needed, 2 * size)
