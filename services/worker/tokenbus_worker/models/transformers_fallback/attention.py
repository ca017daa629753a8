"""The attention implementation that tokenbus registers with transformers.

At start-up, `AttentionTracer` records a model's attention calls. From then on, `PagedAttention` serves them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import AttentionParams, Backend, HeadConfig, KVCache, RopeParams

ATTN_IMPLEMENTATION = "tokenbus"
SUPPORTED_KWARGS = {"scaling", "softcap", "sliding_window", "is_causal"}
# These arguments do not affect the result of attention.
IGNORED_KWARGS = {"dropout", "position_ids", "cache_position", "return_dict", "logits_to_keep"}
UNSUPPORTED_KWARG_DESCRIPTIONS = {"s_aux": "attention sinks", "alibi": "ALiBi", "position_bias": "a bias by position"}


@dataclass(frozen=True)
class AttentionSpec:
    """What one attention call of a forward pass computes."""

    heads: HeadConfig
    params: AttentionParams


@dataclass(frozen=True)
class _Mask:
    """A causal mask. It is not a tensor, so modelling code that computes with its mask fails at start-up."""

    sliding_window: int | None


class AttentionHandler(Protocol):
    """Receives the mask and attention calls of one forward pass."""

    def create_mask(self, mask_function: Callable[..., Tensor], **kwargs: Any) -> _Mask: ...

    def attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> Tensor:
        """Takes [1, num_heads, num_tokens, head_dim], and gives [1, num_tokens, num_heads, head_dim]."""


class AttentionTracer:
    """Records the attention calls of a forward pass over one sequence, and refuses those that the kernels lack."""

    def __init__(self, max_seq_len: int) -> None:
        self.specs: list[AttentionSpec] = []
        self._seq_len = max(max_seq_len, 2)

    def create_mask(self, mask_function: Callable[..., Tensor], **kwargs: Any) -> _Mask:
        """Evaluate the mask for a few queries, to verify that it is causal and to measure its sliding window."""
        if kwargs.get("use_vmap"):
            raise FatalError("its attention has a mask that is not just causal or a sliding window")
        kv_idx = torch.arange(self._seq_len, device=kwargs.get("device"))
        q_idx = kv_idx[[0, self._seq_len // 2, -2, -1], None]
        zero = kv_idx[0]  # The index of the sequence and of the head.
        is_visible = mask_function(zero, zero, q_idx, kv_idx).expand(len(q_idx), self._seq_len)
        if (is_visible & (kv_idx > q_idx)).any():
            raise FatalError("its attention is not causal")

        window = int(is_visible[-1].sum())
        is_in_window = (kv_idx <= q_idx) & (kv_idx > q_idx - window)
        if not torch.equal(is_visible, is_in_window):
            raise FatalError("it has chunked attention, or another mask that is no sliding window")
        return _Mask(sliding_window=window if window < self._seq_len else None)

    def attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> Tensor:
        _check_kwargs(kwargs)
        _check_causal(module, mask, kwargs)
        _check_shapes(q, k, v)
        _, num_heads, num_tokens, _ = q.shape
        _, num_kv_heads, _, k_head_dim = k.shape
        v_head_dim = v.shape[3]

        # The KV cache has one even head_dim for both keys and values.
        head_dim = max(k_head_dim, v_head_dim)
        head_dim += head_dim % 2
        heads = HeadConfig(num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim)
        scale = kwargs.get("scaling") or k_head_dim**-0.5
        # The mask wins over the argument, because transformers' eager attention follows the mask alone.
        sliding_window = mask.sliding_window if mask else kwargs.get("sliding_window")
        params = AttentionParams(scale, sliding_window, kwargs.get("softcap"))
        self.specs.append(AttentionSpec(heads, params))
        return q.new_zeros(1, num_tokens, num_heads, v_head_dim)


def _check_kwargs(kwargs: dict[str, Any]) -> None:
    for name in sorted(kwargs.keys() - SUPPORTED_KWARGS - IGNORED_KWARGS):
        if kwargs[name] is not None and kwargs[name] is not False:
            description = UNSUPPORTED_KWARG_DESCRIPTIONS.get(name, "an unknown argument")
            raise FatalError(f"its attention takes {description} ({name})")


def _check_causal(module: Any, mask: Any, kwargs: dict[str, Any]) -> None:
    is_bidirectional_module = mask is None and not getattr(module, "is_causal", True)
    if kwargs.get("is_causal") is False or is_bidirectional_module:
        raise FatalError("its attention is not causal")
    if not isinstance(mask, _Mask | None):
        raise FatalError("its code makes an attention mask of its own")


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    is_one_sequence = len(q) == 1
    has_key_per_query = q.shape[2] == k.shape[2]
    has_value_per_key = k.shape[:3] == v.shape[:3]
    if not (is_one_sequence and has_key_per_query and has_value_per_key):
        raise FatalError("its attention does not have one key and one value for each token")
    if q.shape[1] % k.shape[1] != 0:
        raise FatalError("num_attention_heads must be a multiple of num_key_value_heads")


class PagedAttention:
    """Serves one step's attention calls. The calls come in the traced order, and every call has its KV cache."""

    def __init__(self, backend: Backend, batch: Batch, specs: list[AttentionSpec], kv_caches: list[KVCache]) -> None:
        self._backend = backend
        self._batch = batch
        self._remaining_calls = zip(specs, kv_caches, strict=True)

    def create_mask(self, mask_function: Callable[..., Tensor], **kwargs: Any) -> _Mask:
        return _Mask(sliding_window=None)  # The specs already hold the sliding windows.

    def attention(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> Tensor:
        spec, kv_cache = next(self._remaining_calls)
        head_dim = spec.heads.head_dim
        heads = [_to_token_major(states, head_dim) for states in (q, k, v)]
        qkv = torch.cat(heads, dim=1).flatten(1).to(self._backend.dtype).contiguous()
        # The modelling code has applied the rope already, so this call only fills the cache.
        self._backend.rope_and_cache(self._batch, qkv, RopeParams(), kv_cache)
        attn_output = self._backend.paged_attention(self._batch, qkv, kv_cache, spec.params)
        attn_output = attn_output.reshape(1, len(qkv), -1, head_dim)
        v_head_dim = v.shape[3]
        return attn_output[..., :v_head_dim].to(v.dtype).contiguous()


def _to_token_major(states: Tensor, head_dim: int) -> Tensor:
    """[1, num_heads, num_tokens, any] to [num_tokens, num_heads, head_dim]. Zero padding changes no dot product."""
    states = states[0].transpose(0, 1)
    padding = head_dim - states.shape[2]
    return F.pad(states, (0, padding)) if padding else states


# The handler cannot be an argument of the model, because not all modelling code passes keyword arguments down.
_current_handler: ContextVar[AttentionHandler] = ContextVar("attention_handler")


@contextmanager
def use_attention(handler: AttentionHandler) -> Iterator[None]:
    """Send the mask and attention calls of the modelling code to `handler`."""
    reset_token = _current_handler.set(handler)
    try:
        yield
    finally:
        _current_handler.reset(reset_token)


def _attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Gives the output and no attention weights, in the signature that transformers requires."""
    return _current_handler.get().attention(module, query, key, value, attention_mask, **kwargs), None


def _create_mask(**kwargs: Any) -> _Mask:
    return _current_handler.get().create_mask(**kwargs)


AttentionInterface.register(ATTN_IMPLEMENTATION, _attention_forward)
AttentionMaskInterface.register(ATTN_IMPLEMENTATION, _create_mask)
