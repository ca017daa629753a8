"""Running a sentence-transformers model: transformers' own encoder, then the pooling that the model's files name."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.steps import NewSequence, Step, StepResult
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.runner.pooling import PoolingHead

# A sequence shares a forward pass with a shorter one if it is at most this factor and this many tokens longer.
BUCKET_LENGTH_FACTOR = 1.25
BUCKET_EXTRA_TOKENS = 4


@dataclass(frozen=True)
class FinishedStep:
    """Takes the place of an `InFlightStep`, since an embedding step is done when `launch` returns."""

    result: StepResult

    def done(self) -> bool:
        return True

    def wait_result(self) -> StepResult:
        return self.result


class EmbeddingRunner:
    """Computes every sequence whole, in the step that adds it, and keeps no cache."""

    def __init__(self, files: ModelFiles, device: Device, dtype: str, trust_remote_code: bool) -> None:
        from transformers import AutoModel  # a worker that generates text never pays for this import
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self._torch_device = device.place
        if trust_remote_code:
            files.fetch_code("AutoModel")
        files.weight_files()  # downloads the weights into the folder
        try:
            model = AutoModel.from_pretrained(
                files.folder, dtype=dtype, trust_remote_code=trust_remote_code, use_safetensors=True
            )
        except Exception as error:  # transformers passes on whatever its parsers raise
            cause = " ".join(str(error).split())
            raise FatalError(f"cannot load {files.source}: {cause}") from None
        self._model = model.to(device.place).eval()
        self._pooling_head = PoolingHead(files, model.config.get_text_config().hidden_size, device.place)

    def launch(self, step: Step) -> FinishedStep:
        result = StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[])
        max_dimensions = self._pooling_head.dimensions
        sequences = []
        for sequence in step.new_sequences:
            if sequence.dimensions and sequence.dimensions > max_dimensions:
                result.failures[sequence.sequence_id] = f"dimensions: this model's embeddings have {max_dimensions}"
            else:
                sequences.append(sequence)
        for bucket in _bucket_by_length(sequences):
            for sequence, hidden_states in zip(bucket, self._encode(bucket), strict=True):
                embedding = self._pooling_head(hidden_states[: len(sequence.token_ids)], sequence.dimensions)
                result.embeddings[sequence.sequence_id] = embedding.tolist()
        return FinishedStep(result)

    def _encode(self, sequences: list[NewSequence]) -> Tensor:
        """The hidden states, [num_seqs, max_seq_len, hidden_size], padded at the end."""
        token_ids = [torch.tensor(sequence.token_ids) for sequence in sequences]
        masks = [torch.ones_like(row) for row in token_ids]
        output = self._model(
            input_ids=pad_sequence(token_ids, batch_first=True).to(self._torch_device),
            attention_mask=pad_sequence(masks, batch_first=True).to(self._torch_device),
        )
        hidden_states: Tensor = output.last_hidden_state
        return hidden_states.float()


def _bucket_by_length(sequences: list[NewSequence]) -> Iterator[list[NewSequence]]:
    """Buckets of similar length, so that little of a forward pass is padding."""
    remaining = sorted(sequences, key=lambda sequence: len(sequence.token_ids))
    while remaining:
        max_len = BUCKET_LENGTH_FACTOR * len(remaining[0].token_ids) + BUCKET_EXTRA_TOKENS
        bucket = [sequence for sequence in remaining if len(sequence.token_ids) <= max_len]
        remaining = remaining[len(bucket) :]
        yield bucket
