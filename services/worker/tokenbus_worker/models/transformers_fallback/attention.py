"""The attention that borrowed code calls: surveyed once, and from then on served from the paged cache."""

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

IMPLEMENTATION = "tokenbus"
OBEYED = {"scaling", "softcap", "sliding_window", "is_causal"}
IDLE = {"dropout", "position_ids", "cache_position", "return_dict", "logits_to_keep"}  # these change no score
MEANINGS = {"s_aux": "attention sinks", "alibi": "ALiBi", "position_bias": "a bias by position"}


@dataclass(frozen=True)
class Call:
    heads: HeadConfig
    focus: AttentionParams


@dataclass(frozen=True)
class _Mask:
    """Stands in for a tensor, so that code which computes with its mask fails at start-up."""

    window: int | None


class Pass(Protocol):
    """One run of the model's body."""

    def mask(self, mask_function: Callable[..., Tensor], **facts: Any) -> _Mask: ...

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        """From [1, head, row, size] to [1, row, head, size]."""


class Survey:
    """Lists the calls of a run over one sequence."""

    def __init__(self, longest: int) -> None:
        self.calls: list[Call] = []
        self._longest = max(longest, 2)

    def mask(self, mask_function: Callable[..., Tensor], **facts: Any) -> _Mask:
        if facts.get("use_vmap"):
            raise FatalError("its attention has a mask that is not just causal or a sliding window")
        keys = torch.arange(self._longest, device=facts.get("device"))
        queries = keys[[0, len(keys) // 2, -2, -1], None]
        visible = mask_function(keys[0], keys[0], queries, keys).expand(len(queries), len(keys))
        if (visible & (keys > queries)).any():
            raise FatalError("its attention is not causal")
        window = int(visible[-1].sum())
        if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
            raise FatalError("it has chunked attention, or another mask that is no sliding window")
        return _Mask(window if window < len(keys) else None)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        for name in sorted(options.keys() - OBEYED - IDLE):
            if options[name] is not None and options[name] is not False:
                raise FatalError(f"its attention takes {MEANINGS.get(name, 'an unknown argument')} ({name})")
        if options.get("is_causal") is False or (mask is None and not getattr(module, "is_causal", True)):
            raise FatalError("its attention is not causal")
        if not isinstance(mask, _Mask | None):
            raise FatalError("its code makes an attention mask of its own")
        if len(query) != 1 or query.shape[2] != key.shape[2] or key.shape[:3] != value.shape[:3]:
            raise FatalError("its attention does not have one key and one value for each token")
        if query.shape[1] % key.shape[1]:
            raise FatalError("num_attention_heads must be a multiple of num_key_value_heads")
        size = max(key.shape[3], value.shape[3])
        window = mask.window if mask else options.get("sliding_window")  # eager attention obeys the mask alone
        focus = AttentionParams(options.get("scaling") or key.shape[3] ** -0.5, window, options.get("softcap"))
        self.calls.append(Call(HeadConfig(query.shape[1], key.shape[1], size + size % 2), focus))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


class Paged:
    """The calls come in the order of the survey, and each has a cache of its own."""

    def __init__(self, backend: Backend, batch: Batch, calls: list[Call], caches: list[KVCache]) -> None:
        self._backend, self._batch, self._calls = backend, batch, zip(calls, caches, strict=True)

    def mask(self, mask_function: Callable[..., Tensor], **facts: Any) -> _Mask:
        return _Mask(None)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        call, cache = next(self._calls)
        heads = [_widened(each[0].transpose(0, 1), call.heads.head_dim) for each in (query, key, value)]
        qkv = torch.cat(heads, dim=1).flatten(1).to(self._backend.dtype).contiguous()
        self._backend.rope_and_cache(self._batch, qkv, RopeParams(), cache)
        attended = self._backend.paged_attention(self._batch, qkv, cache, call.focus)
        by_head = attended.reshape(1, len(qkv), -1, call.heads.head_dim)
        return by_head[..., : value.shape[3]].to(value.dtype).contiguous()


def _widened(heads: Tensor, size: int) -> Tensor:
    """Zeros change no score, and give keys and values the one size that a cache has."""
    return heads if heads.shape[2] == size else F.pad(heads, (0, size - heads.shape[2]))


_current: ContextVar[Pass] = ContextVar("pass")  # not all modelling code hands keyword arguments down


@contextmanager
def attending(through: Pass) -> Iterator[None]:
    token = _current.set(through)
    try:
        yield
    finally:
        _current.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(module, query, key, value, attention_mask, **options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **facts: _current.get().mask(**facts))
