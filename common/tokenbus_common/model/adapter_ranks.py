"""The limits on an adapter's LoRA ranks, and checking them before any worker reads its tensors."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_folder
from tokenbus_common.model.safetensors_header import read_header
from tokenbus_common.model.tensor_names import is_skipped_tensor
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import ModelSettings

DEFAULT_MAX_LORA_RANK = 16
PEFT_DEFAULT_RANK = 8


@dataclass(frozen=True)
class RankLimits:
    """The largest LoRA ranks that a slot takes."""

    linear: int
    expert: int

    def check(self, adapter_name: str, layer_name: str, lora_rank: int, is_expert: bool) -> None:
        limit = self.expert if is_expert else self.linear
        if lora_rank > limit:
            flag = "--max-expert-lora-rank" if is_expert else "--max-lora-rank"
            raise FatalError(
                f"the adapter {adapter_name} has the rank {lora_rank} in {layer_name}, but {flag} is {limit}"
            )


def resolve_rank_limits(settings: ModelSettings) -> RankLimits:
    if not settings.max_loras:
        if settings.max_lora_rank is not None or settings.max_expert_lora_rank is not None:
            raise FatalError("--max-lora-rank and --max-expert-lora-rank need --max-loras")
        return RankLimits(linear=0, expert=0)
    linear = settings.max_lora_rank or DEFAULT_MAX_LORA_RANK
    expert = linear if settings.max_expert_lora_rank is None else settings.max_expert_lora_rank
    return RankLimits(linear, expert)


def check_ranks(model: ModelInfo, download_dir: Path | None) -> None:
    """Raises FatalError if one of the model's adapters is too wide for its slots. No tensor is read."""
    if not model.max_loras:
        return
    limits = RankLimits(linear=model.max_lora_rank, expert=model.max_expert_lora_rank)
    for adapter in model.adapters:
        for layer_name, lora_rank in _read_ranks(adapter.name, find_folder(adapter, download_dir)).items():
            if not is_skipped_tensor(layer_name):
                limits.check(adapter.name, layer_name, lora_rank, is_expert="experts" in layer_name.split("."))


def layer_pattern(pattern: str) -> re.Pattern[str]:
    """A key of peft's `rank_pattern` or `alpha_pattern`, which matches the last parts of a layer's name."""
    return re.compile(rf"(.*\.)?({pattern})")


def _read_ranks(name: str, folder: Path) -> dict[str, int]:
    """The LoRA rank of each layer. As in a worker, the shapes decide, which peft makes from `r` and `rank_pattern`."""
    ranks: dict[str, int] = {}
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        for key, tensor in read_header(folder / ADAPTER_WEIGHTS).entries.items():
            if not key.endswith(".lora_A.weight"):
                continue
            module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight").removesuffix(".base_layer")
            if module.endswith(".experts"):
                ranks.update(_stacked_expert_ranks(module, config))
            else:
                ranks[module] = int(tensor["shape"][0])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, re.error) as error:
        raise FatalError(f"cannot read the adapter {name}: {error}") from None
    return ranks


def _stacked_expert_ranks(module: str, config: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """The shape of stacked experts has their number multiplied in, so their ranks come from the config."""
    rank_pattern = config.get("rank_pattern") or {}
    for target in config.get("target_parameters") or []:
        parameter = f"{module}.{target.rpartition('.')[2]}"
        if f".{parameter}".endswith(f".{target}"):
            ranks = (rank for pattern, rank in rank_pattern.items() if layer_pattern(pattern).fullmatch(parameter))
            yield parameter, int(next(ranks, config.get("r", PEFT_DEFAULT_RANK)))
