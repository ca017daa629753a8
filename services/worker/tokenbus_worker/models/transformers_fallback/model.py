"""The `Model` that runs transformers' modelling code.

A step's tokens go through the base model as one packed sequence. Only the rows that need logits go through the rest.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import NO_ADAPTER, Batch, pack_batch
from tokenbus_worker.backends.interface import KVCache
from tokenbus_worker.layers.interface import CacheSizes, CacheTensors
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.attention import (
    ATTN_IMPLEMENTATION,
    AttentionHandler,
    AttentionTracer,
    PagedAttention,
    use_attention,
)
from tokenbus_worker.models.transformers_fallback.module_patcher import ModulePatcher
from tokenbus_worker.models.transformers_fallback.rope import pin_rope_length

FORWARD_KWARGS = {"use_cache": False, "return_dict": True, "output_attentions": False, "output_hidden_states": False}


@dataclass(frozen=True)
class _SubmodelCall:
    module: Any
    output: Any


class TransformersModel:
    capturable = False
    has_capturable_logits = False

    def __init__(self, skeleton: Any, loader: WeightLoader) -> None:
        """Loads the weights into `skeleton`, and traces one forward pass to learn the model's structure."""
        self._hf_model = skeleton
        self._loader = loader
        self._kv_caches: list[KVCache] = []
        self._patcher = ModulePatcher(skeleton, loader)
        self._patcher.patch_all()
        pin_rope_length(skeleton, loader.max_seq_len)
        skeleton.config._attn_implementation = ATTN_IMPLEMENTATION

        tracer = AttentionTracer(loader.max_seq_len)
        logits, last_call = self._trace(tracer)
        if not tracer.specs:
            raise FatalError("its code does not use transformers' attention interface")
        if last_call is None or getattr(last_call.output, "last_hidden_state", None) is None:
            raise FatalError("its code has no body that returns a last_hidden_state")
        self.vocab_size = logits.shape[1]
        if self.vocab_size != skeleton.config.vocab_size:
            raise FatalError(f"it gives {self.vocab_size} logits, which is not its vocab_size")
        self.attention_specs = tracer.specs
        self._base_model = last_call.module
        self._base_model_output = last_call.output

    def _trace(self, tracer: AttentionTracer) -> tuple[Tensor, _SubmodelCall | None]:
        """Run one token. Gives the logits, and the last nested model to return, which is the base model."""
        calls: list[_SubmodelCall] = []

        def record_call(module: Any, inputs: Any, output: Any) -> None:
            calls.append(_SubmodelCall(module, output))

        hooks = []
        for module in self._hf_model.modules():
            if isinstance(module, PreTrainedModel) and module is not self._hf_model:
                hooks.append(module.register_forward_hook(record_call))
        with use_attention(tracer):
            logits = self._run_sequence(self._dummy_token_ids(1))
        for hook in hooks:
            hook.remove()
        last_call = calls[-1] if calls else None
        return logits, last_call

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        self._kv_caches.clear()  # The old caches are freed before the new ones are allocated.
        tensors = []
        for spec in self.attention_specs:
            kv_cache = self._loader.backend.allocate_kv_cache(
                cache_sizes.num_blocks, spec.heads, self._loader.kv_cache_dtype
            )
            self._kv_caches.append(kv_cache)
            tensors += kv_cache.tensors
        return CacheTensors(blocks=tensors)

    def __call__(self, batch: Batch) -> Tensor:
        attention = PagedAttention(self._loader.backend, batch, self.attention_specs, self._kv_caches)
        return self.run_base_model(batch, attention)

    @torch.no_grad()
    def run_base_model(self, batch: Batch, attention: AttentionHandler) -> Tensor:
        """The last hidden states, as [num_tokens, hidden_size]."""
        self._patcher.batch = batch
        input_ids = self._loader.backend.gather_token_ids(batch).long()[None]
        position_ids = batch.positions.long()[None]
        with use_attention(attention):
            output = self._base_model(input_ids=input_ids, position_ids=position_ids, **FORWARD_KWARGS)
        hidden_states: Tensor = output.last_hidden_state[0]
        return hidden_states

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Families differ in what follows the base model, so run the whole model with the base model stubbed out."""

        def stub_forward(*args: Any, **kwargs: Any) -> Any:
            return replace(self._base_model_output, last_hidden_state=hidden_states[None])

        self._base_model.forward = stub_forward
        try:
            return self._run_hf_model(self._dummy_token_ids(len(hidden_states)))
        finally:
            del self._base_model.forward

    def eager_logits(self, token_ids: Tensor) -> Tensor:
        """The logits of one sequence, computed with transformers' eager attention and no KV cache."""
        self._hf_model.config._attn_implementation = "eager"
        try:
            return self._run_sequence(token_ids)
        finally:
            self._hf_model.config._attn_implementation = ATTN_IMPLEMENTATION

    def _run_sequence(self, token_ids: Tensor) -> Tensor:
        """The logits of one whole sequence, outside any step."""
        # The linear layers read only the adapter indices of this batch, so its block table can be any tensor.
        num_tokens = len(token_ids)
        zero = np.array([0])  # The sequence's slot, number of computed tokens and state slot.
        packed = pack_batch(zero, zero, np.array([num_tokens]), np.array([NO_ADAPTER]), zero)
        table = token_ids[None]
        self._patcher.batch = Batch.from_packed(self._loader.device.upload(packed), num_tokens, 1, table, table)
        return self._run_hf_model(token_ids)

    @torch.no_grad()
    def _run_hf_model(self, token_ids: Tensor) -> Tensor:
        logits: Tensor = self._hf_model(input_ids=token_ids.long()[None], **FORWARD_KWARGS).logits[0]
        return logits.float().contiguous()

    def _dummy_token_ids(self, num_tokens: int) -> Tensor:
        return torch.zeros(num_tokens, dtype=torch.int32, device=self._loader.device.place)
