"""A decoder-only transformer: the token embedding, the residual blocks, the final norm and the LM head."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Matrix, NormParams
from tokenbus_worker.layers.interface import CacheSizes, CacheTensors, Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.per_layer_inputs import PerLayerEmbedding
from tokenbus_worker.weights.sharding import WeightSlice


@dataclass(frozen=True)
class ResidualBlock:
    """`residual += post_norm(layer(pre_norm(residual)))`. A decoder layer has two: attention, and the MLP."""

    pre_norm: NormParams | None
    layer: Layer
    post_norm: NormParams | None = None
    update_scale: float = 1.0  # A factor for what is added to the residual.
    sum_scale: float = 1.0  # A factor for the residual after that.


@dataclass(frozen=True)
class EmbeddingConfig:
    """How token ids become hidden states, and how hidden states become logits."""

    vocab_size: int
    hidden_size: int
    tie_word_embeddings: bool
    embed_tokens_name: str = "model.embed_tokens"
    embed_scale: float = 1.0
    embed_positions: Matrix | None = None  # Learned position embeddings, for a family without rope.
    per_layer_embedding: PerLayerEmbedding | None = None
    logit_softcap: float | None = None


class Decoder:
    """The `Model` of every built-in family. The embedding and the LM head are sharded along the vocabulary."""

    capturable = True

    def __init__(
        self, loader: WeightLoader, config: EmbeddingConfig, blocks: list[ResidualBlock], final_norm: NormParams
    ) -> None:
        self.vocab_size = config.vocab_size
        self.has_capturable_logits = not config.logit_softcap
        self._config = config
        self._blocks = blocks
        self._final_norm = final_norm
        self._backend = loader.backend
        self._parallel_group = loader.parallel_group

        vocab_shard = loader.shard(config.vocab_size)
        self._vocab_start = vocab_shard.local.start
        embed_name = config.embed_tokens_name
        self._embed_tokens = loader.embedding(WeightSlice.sharded(embed_name, vocab_shard), config.hidden_size)
        self._lm_head = self._embed_tokens
        if loader.has_lm_head and not _is_lm_head_tied(loader, config):
            self._lm_head = loader.embedding(WeightSlice.sharded("lm_head", vocab_shard), config.hidden_size)

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        caches = CacheTensors()
        for block in self._blocks:
            caches += block.layer.allocate(cache_sizes)
        return caches

    def __call__(self, batch: Batch) -> Tensor:
        backend = self._backend
        token_ids = backend.gather_token_ids(batch)
        # A rank gives zeros for the tokens outside its shard, so the sum over the ranks is the whole embedding.
        residual = backend.embed(token_ids, self._embed_tokens, self._vocab_start, self._config.embed_scale)
        residual = self._parallel_group.all_reduce(residual)
        images = batch.images
        if images:
            residual.index_copy_(0, images.rows, images.embeddings)
        if self._config.per_layer_embedding:
            self._config.per_layer_embedding.compute(token_ids, residual, batch)

        update = None  # what has yet to be added to the residual, so that the next norm can do both in one kernel
        if self._config.embed_positions:
            update = backend.embed(batch.positions, self._config.embed_positions)
        layer_inputs = _after_blocks(images.layer_inputs) if images else {}
        for index, block in enumerate(self._blocks):
            update = block.layer(self._add_and_norm(residual, update, block.pre_norm), batch)
            if images and index in layer_inputs:
                update.index_add_(0, images.rows, layer_inputs[index])
            if block.post_norm:
                update = backend.norm(update, None, block.post_norm)
            if block.update_scale != 1 or block.sum_scale != 1:
                backend.add(residual, update, block.update_scale, block.sum_scale)
                update = None
        return self._add_and_norm(residual, update, self._final_norm)

    def _add_and_norm(self, residual: Tensor, update: Tensor | None, norm: NormParams | None) -> Tensor:
        """Changes `residual` in place."""
        if norm:
            return self._backend.norm(residual, update, norm)
        if update is not None:
            self._backend.add(residual, update)
        return residual

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self._backend.logits(hidden_states, self._lm_head)
        softcap = self._config.logit_softcap
        if softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return self._parallel_group.all_gather(logits, self.vocab_size)


def _after_blocks(layer_inputs: list[Tensor]) -> dict[int, Tensor]:
    """By the index of each layer's second block."""
    return {2 * layer_idx + 1: inputs for layer_idx, inputs in enumerate(layer_inputs)}


def _is_lm_head_tied(loader: WeightLoader, config: EmbeddingConfig) -> bool:
    if not config.tie_word_embeddings:
        return False
    return not loader.checkpoint.are_untied("lm_head.weight", f"{config.embed_tokens_name}.weight")
