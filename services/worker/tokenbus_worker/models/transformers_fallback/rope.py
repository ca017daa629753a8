"""A transformers model's rope: applying the rope flags, and pinning the length that some rope types depend on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.json_types import Json

LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")
LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def apply_rope_overrides(hf_config: Any, rope_overrides: Json) -> None:
    """Change the config in place, as --rope-scaling and --rope-factor say."""
    if not rope_overrides:
        return
    rope_parameters = getattr(hf_config, "rope_parameters", None) or {}
    # A sliding window's rope needs no scaling, because a longer context does not widen the window.
    rope = rope_parameters.get("full_attention", rope_parameters)
    if not rope or "rope_type" not in rope:
        raise FatalError("it has no rope for --rope-scaling and --rope-factor to stretch")
    defaults = LLAMA3_DEFAULTS if rope_overrides.get("rope_type") == "llama3" else {}
    rope.update(defaults | rope | rope_overrides)
    for name in ("max_position_embeddings", "original_max_position_embeddings"):
        if name in rope_overrides and hasattr(hf_config, name):
            setattr(hf_config, name, rope_overrides[name])
    hf_config.standardize_rope_params()


def has_length_dependent_rope(hf_config: Any) -> bool:
    return _depends_on_length(getattr(hf_config, "rope_parameters", None))


def pin_rope_length(hf_model: Any, max_seq_len: int) -> None:
    """Make a length-dependent rope always compute for `max_seq_len`, so that cached keys stay valid."""
    rotary_modules = [module for module in hf_model.modules() if _depends_on_length(getattr(module, "rope_type", None))]
    if not rotary_modules and has_length_dependent_rope(hf_model.config):
        raise FatalError("its rope depends on the length, in code where that length cannot be fixed")
    for module in rotary_modules:
        module.forward = partial(_forward_at_max_seq_len, module.forward, max_seq_len)


def _depends_on_length(rope: object) -> bool:
    """`rope` is a rope type, or dictionaries of any depth that contain rope types."""
    return any(rope_type in str(rope) for rope_type in LENGTH_DEPENDENT_ROPE_TYPES)


def _forward_at_max_seq_len(
    forward: Callable[..., Any], max_seq_len: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor | tuple[Tensor, ...]:
    """transformers takes the length from the highest position, so append the last position and drop its result."""
    position_ids = F.pad(position_ids, (0, 1), value=max_seq_len - 1)
    embeddings = forward(x, position_ids, *args, **kwargs)  # Every tensor is [..., num_tokens + 1, rotary_dim].
    if isinstance(embeddings, Tensor):
        return embeddings[..., :-1, :]
    return tuple(embedding[..., :-1, :] for embedding in embeddings)
