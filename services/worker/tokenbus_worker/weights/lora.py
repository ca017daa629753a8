"""LoRA adapters in peft's format, as the two low-rank factors that each linear layer gets."""

import math
import re
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.model.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tokenbus_worker.weights.checkpoint import in_tower, text_name
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class _Config(BaseModel):
    """What else peft can do either stores further tensors, which are refused by their names, or is listed here."""

    peft_type: Literal["LORA"]
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: Literal[False] = False
    use_qalora: Literal[False] = False
    layer_replication: None = None
    alora_invocation_tokens: None = None
    arrow_config: None = None
    use_bdlora: Literal[False] | None = None
    # The others change the model's own weights, unless the adapter was converted when it was saved.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    def scale(self, layer: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class _Adapter:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        try:
            self._config = _Config.model_validate_json((folder / ADAPTER_CONFIG).read_bytes())
            stored = load_file(folder / ADAPTER_WEIGHTS)
        except ValidationError as error:
            raise FatalError(f"the {ADAPTER_CONFIG} of the adapter {name} cannot be served: {explain(error)}") from None
        except (OSError, SafetensorError) as error:
            raise FatalError(f"cannot read the adapter {name}: {error}") from None
        self._tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in stored.items()}
        self._keys = {text_name(key): key for key in self._tensors}
        self.unused = {key for key in self._tensors if not in_tower(key)}

    def factors(self, part: WeightSlice, inputs: Shard) -> tuple[Tensor, Tensor]:
        """[rank, inputs] and [outputs, rank], with a rank of 0 if it leaves that layer alone."""
        first, second = (self._keys.get(text_name(f"{part.name}.lora_{each}.weight")) for each in "AB")
        if first is None or second is None:
            return torch.zeros(0, len(inputs.local)), torch.zeros(sum(map(len, part.rows)), 0)
        self.unused -= {first, second}
        down, up = self._tensors[first].float(), self._tensors[second].float()
        if not down.numel() or (down.shape, up.shape) != ((len(down), inputs.size), (part.out_features, len(down))):
            raise FatalError(
                f"the adapter {self.name} is for another model: its {part.name} has the shapes {tuple(down.shape)} "
                f"and {tuple(up.shape)}, but the layer has {inputs.size} inputs and {part.out_features} outputs"
            )
        up = up * self._config.scale(first.removesuffix(".lora_A.weight"), len(down))
        return down[:, inputs.local.start : inputs.local.stop], torch.cat(
            [up[each.start : each.stop] for each in part.rows]
        )


class LoraAdapters:
    def __init__(self, folders: dict[str, Path]) -> None:
        self._adapters = [_Adapter(name, folder) for name, folder in folders.items()]

    def factors(self, parts: list[WeightSlice], inputs: Shard) -> list[list[Tensor]]:
        """Every adapter's first factor and every adapter's second, padded to one rank. Nothing if none applies."""
        downs, ups = [], []
        for adapter in self._adapters:
            own_downs, own_ups = zip(*(adapter.factors(part, inputs) for part in parts), strict=True)
            downs.append(torch.cat(own_downs))
            ups.append(torch.block_diag(*own_ups))
        if not (rank := max(map(len, downs), default=0)):
            return []
        return [
            [F.pad(down, (0, 0, 0, rank - len(down))) for down in downs],
            [F.pad(up, (0, rank - up.shape[1])) for up in ups],
        ]

    def check_all_used(self) -> None:
        for adapter in self._adapters:
            if adapter.unused:
                raise FatalError(
                    f"the adapter {adapter.name} has {min(adapter.unused)}, which cannot be applied: only LoRA on "
                    "this model's linear layers is, and not on its embeddings, output head, experts or routers"
                )
