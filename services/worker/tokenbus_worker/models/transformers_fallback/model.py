"""Running borrowed code: a step's rows as one packed sequence through its body, and chosen rows through the rest."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.backends.interface import KVCache
from tokenbus_worker.layers.interface import CacheTensors
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.attention import IMPLEMENTATION, Paged, Pass, Survey, attending
from tokenbus_worker.models.transformers_fallback.rope import fix_rope_length
from tokenbus_worker.models.transformers_fallback.weights import Weights

PLAIN = {"use_cache": False, "return_dict": True, "output_attentions": False, "output_hidden_states": False}


class TransformersModel:
    capturable = False

    def __init__(self, skeleton: Any, loader: WeightLoader) -> None:
        self._whole, self._loader, self._weights = skeleton, loader, Weights(skeleton, loader)
        self._caches: list[KVCache] = []
        fix_rope_length(skeleton, loader.max_seq_len)
        skeleton.config._attn_implementation = IMPLEMENTATION
        self._survey()

    def _survey(self) -> None:
        """A dry run shows the attention calls, and which module is the body: the last model within to return."""
        survey, returned = Survey(self._loader.max_seq_len), []
        hooks = [
            module.register_forward_hook(lambda module, _, output: returned.append((module, output)))
            for module in self._whole.modules()
            if isinstance(module, PreTrainedModel) and module is not self._whole
        ]
        with attending(survey):
            self.vocab_size = self._own_run(self._zeros(1)).shape[1]
        for hook in hooks:
            hook.remove()
        if not survey.calls:
            raise FatalError("its code does not use transformers' attention interface")
        if not returned or getattr(returned[-1][1], "last_hidden_state", None) is None:
            raise FatalError("its code has no body that returns a last_hidden_state")
        if self.vocab_size != self._whole.config.vocab_size:
            raise FatalError(f"it gives {self.vocab_size} logits, which is not its vocab_size")
        self.calls, (self._body, self._output) = survey.calls, returned[-1]

    def allocate(self, blocks: int, states: int) -> CacheTensors:
        self._caches.clear()
        self._caches += (
            self._loader.backend.allocate_kv_cache(blocks, call.heads, self._loader.kv_cache_dtype)
            for call in self.calls
        )
        return CacheTensors(blocks=[tensor for cache in self._caches for tensor in cache.tensors])

    def __call__(self, batch: Batch) -> Tensor:
        return self.hidden(batch, Paged(self._loader.backend, batch, self.calls, self._caches))

    @torch.no_grad()
    def hidden(self, batch: Batch, through: Pass) -> Tensor:
        self._weights.batch = batch
        tokens, positions = self._loader.backend.gather_token_ids(batch).long()[None], batch.positions.long()[None]
        with attending(through):
            hidden: Tensor = self._body(input_ids=tokens, position_ids=positions, **PLAIN).last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The whole model runs, with a body that only returns these rows: what follows it differs by family."""
        self._body.forward = lambda *_, **__: replace(self._output, last_hidden_state=hidden[None])
        try:
            return self._logits(self._zeros(len(hidden)))
        finally:
            del self._body.forward

    def eager_logits(self, tokens: Tensor) -> Tensor:
        """Those of one sequence, through the model's own attention."""
        self._whole.config._attn_implementation = "eager"
        try:
            return self._own_run(tokens)
        finally:
            self._whole.config._attn_implementation = IMPLEMENTATION

    def _own_run(self, tokens: Tensor) -> Tensor:
        packed = self._loader.device.upload(pack_batch(*np.array([[0], [0], [len(tokens)], [-1], [0]])))
        self._weights.batch = Batch.from_packed(
            packed, len(tokens), 1, tokens[None], tokens[None]
        )  # for its adapters alone
        return self._logits(tokens)

    @torch.no_grad()
    def _logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._whole(input_ids=tokens.long()[None], **PLAIN).logits[0]
        return logits.float().contiguous()

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._loader.device.place)
