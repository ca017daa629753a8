"""Running the steps of an embedding model or a reranker. A reranker's score travels as a vector of one number."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tokenbus_common.protocol.steps import NewSequence, Step, StepResult


class Encoder(Protocol):
    hidden_size: int

    def __call__(self, sequences: list[NewSequence]) -> list[Tensor]:
        """Every sequence's last hidden states, as [num_tokens, hidden_size] in fp32, or a reranker's one logit."""


class Head(Protocol):
    dimensions: int

    def __call__(self, encoded: Tensor, dimensions: int | None, /) -> Tensor: ...


class RelevanceHead:
    dimensions = 1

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

    def launch(self, step: Step) -> FinishedStep:
        result = StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[])
        max_dimensions = self.head.dimensions
        sequences = []
        for sequence in step.new_sequences:
            if sequence.dimensions and sequence.dimensions > max_dimensions:
                result.failures[sequence.sequence_id] = f"dimensions: this model's embeddings have {max_dimensions}"
            else:
                sequences.append(sequence)
        if sequences:
            for sequence, encoded in zip(sequences, self.encoder(sequences), strict=True):
                result.embeddings[sequence.sequence_id] = self.head(encoded, sequence.dimensions).tolist()
        return FinishedStep(result)


def token_type_ids(sequence: NewSequence) -> list[int]:
    """0 for a text or a pair's first text, and 1 for its second."""
    num_second = sequence.num_second_segment_tokens
    return [0] * (len(sequence.token_ids) - num_second) + [1] * num_second
