"""A borrowed model's rope: the flags that change it, and the fixed length of the kinds that depend on one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.models.config import Json

BY_LENGTH = ("dynamic", "longrope")
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def apply_rope_flags(config: Any, flags: Json) -> None:
    if not flags:
        return
    ropes = getattr(config, "rope_parameters", None) or {}
    rope = ropes.get("full_attention", ropes)  # a window's rope never sees a longer distance
    if not rope or "rope_type" not in rope:
        raise FatalError("it has no rope for --rope-scaling and --rope-factor to stretch")
    rope.update((LLAMA3 if flags.get("rope_type") == "llama3" else {}) | rope | flags)
    for name in ("max_position_embeddings", "original_max_position_embeddings"):
        if name in flags and hasattr(config, name):
            setattr(config, name, flags[name])
    config.standardize_rope_params()


def fix_rope_length(model: Any, longest: int) -> None:
    """transformers takes a step's last position for the length, so each step gets one more, which is then dropped."""
    rotaries = [module for module in model.modules() if _by_length(getattr(module, "rope_type", None))]
    if not rotaries and _by_length(getattr(model.config, "rope_parameters", None)):
        raise FatalError("its rope depends on the length, in code where that length cannot be fixed")
    for module in rotaries:
        module.forward = partial(_at_length, module.forward, longest)


def _by_length(description: object) -> bool:
    return any(kind in str(description) for kind in BY_LENGTH)


def _at_length(
    forward: Callable[..., Any], longest: int, x: Tensor, position_ids: Tensor, *more: Any, **named: Any
) -> Tensor | tuple[Tensor, ...]:
    angles = forward(x, F.pad(position_ids, (0, 1), value=longest - 1), *more, **named)  # [..., row, width]
    return angles[..., :-1, :] if isinstance(angles, Tensor) else tuple(each[..., :-1, :] for each in angles)
