"""A decoder: an embedding, branches that each add to the residual, and an output head."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Matrix, NormParams
from tokenbus_worker.layers.interface import CacheTensors, Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.weights.sharding import WeightSlice


@dataclass(frozen=True)
class ResidualBlock:
    before: NormParams
    layer: Layer
    after: NormParams | None = None


@dataclass(frozen=True)
class EmbeddingConfig:
    """How tokens go in and logits come out."""

    vocabulary: int
    width: int
    tied: bool
    embedding: str = "model.embed_tokens"
    scale: float = 1.0
    positions: Matrix | None = None  # learned ones
    softcap: float | None = None


class Decoder:
    capturable = True

    def __init__(
        self, loader: WeightLoader, ends: EmbeddingConfig, branches: list[ResidualBlock], norm: NormParams
    ) -> None:
        self.vocab_size, self._ends, self._branches, self._norm = ends.vocabulary, ends, branches, norm
        self._backend, self._ranks, tokens = loader.backend, loader.parallel_group, loader.shard(ends.vocabulary)
        self._first_token = tokens.local.start
        self._embedding = loader.embedding(WeightSlice.of(ends.embedding, tokens), ends.width)
        tied = ends.tied and not loader.checkpoint.differ("lm_head.weight", f"{ends.embedding}.weight")
        self._head = self._embedding if tied else loader.embedding(WeightSlice.of("lm_head", tokens), ends.width)

    def allocate(self, blocks: int, states: int) -> CacheTensors:
        return sum((branch.layer.allocate(blocks, states) for branch in self._branches), CacheTensors())

    def __call__(self, batch: Batch) -> Tensor:
        backend, ends = self._backend, self._ends
        residual = self._ranks.all_reduce(
            backend.embed(backend.gather_token_ids(batch), self._embedding, self._first_token, ends.scale)
        )
        update = backend.embed(batch.positions, ends.positions) if ends.positions else None
        for branch in self._branches:  # each norm adds the last update to the residual
            update = branch.layer(backend.norm(residual, update, branch.before), batch)
            if branch.after:
                update = backend.norm(update, None, branch.after)
        return backend.norm(residual, update, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self._backend.logits(hidden, self._head), self._ends.softcap
        return self._ranks.all_gather(logits.div_(cap).tanh_().mul_(cap) if cap else logits, self.vocab_size)
