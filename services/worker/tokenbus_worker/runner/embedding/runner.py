"""Running the steps of an embedding model or a reranker. A reranker's score travels as a vector of one number."""

from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor

from tokenbus_common.protocol.steps import NewSequence, Step, StepResult
from tokenbus_worker.devices.interface import Device


class Encoder(Protocol):
    hidden_size: int

    def __call__(self, sequences: list[NewSequence]) -> list[Tensor]:
        """Every sequence's last hidden states, as [num_tokens, hidden_size] in fp32, or a reranker's one logit."""


class Head(Protocol):
    dimensions: int
    include_prompt: bool  # If False, the head is not given the hidden states of the model's own prompt.

    def __call__(self, encoded: Tensor, dimensions: int | None, /) -> Tensor: ...


class RelevanceHead:
    dimensions = 1
    include_prompt = True

    def __call__(self, logit: Tensor, dimensions: int | None) -> Tensor:
        return logit.sigmoid()


@dataclass(frozen=True)
class FinishedStep:
    """Takes the place of an `InFlightStep`, since an embedding step is done when `launch` returns."""

    result: StepResult

    def done(self) -> bool:
        return True

    def wait_result(self) -> StepResult:
        return self.result


@dataclass(frozen=True)
class EmbeddingRunner:
    """Computes every sequence whole, in the step that adds it, and keeps nothing of it."""

    encoder: Encoder
    head: Head
    device: Device

    def launch(self, step: Step) -> FinishedStep:
        result = StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[])
        sequences = []
        for sequence in step.new_sequences:
            if refusal := self._refusal(sequence):
                result.failures[sequence.sequence_id] = refusal
            else:
                sequences.append(sequence)
        if sequences:
            result.embeddings.update(self._embed(sequences))
        return FinishedStep(result)

    def _embed(self, sequences: list[NewSequence]) -> dict[int, list[float]]:
        """By sequence id. All vectors come to the host in one copy."""
        vectors = {}
        for sequence, encoded in zip(sequences, self.encoder(sequences), strict=True):
            included = encoded[self._num_excluded_tokens(sequence) :]
            vectors[sequence.sequence_id] = self.head(included, sequence.dimensions)
        values = iter(self.device.download(torch.cat(list(vectors.values()))).wait())
        return {sequence_id: list(islice(values, len(vector))) for sequence_id, vector in vectors.items()}

    def _refusal(self, sequence: NewSequence) -> str | None:
        if sequence.dimensions and sequence.dimensions > self.head.dimensions:
            return f"dimensions: this model's embeddings have {self.head.dimensions}"
        if self._num_excluded_tokens(sequence) >= len(sequence.token_ids):
            return "this model leaves its prompt out of an embedding, and the input has no token after the prompt"
        return None

    def _num_excluded_tokens(self, sequence: NewSequence) -> int:
        return 0 if self.head.include_prompt else sequence.num_instruction_tokens


def token_type_ids(sequence: NewSequence) -> list[int]:
    """0 for a text or a pair's first text, and 1 for its second."""
    num_second = sequence.num_second_segment_tokens
    return [0] * (len(sequence.token_ids) - num_second) + [1] * num_second
