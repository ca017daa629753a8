"""Reading LoRA adapters in peft's format, and giving every linear layer its `lora_a` and `lora_b`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ValidationError, field_validator
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.model.adapter_files import ADAPTER_CONFIG, AdapterFiles
from tokenbus_common.model.adapter_ranks import RankLimits, layer_pattern
from tokenbus_common.model.tensor_names import canonical_name, is_skipped_tensor
from tokenbus_worker.weights.checkpoint import Checkpoint
from tokenbus_worker.weights.expert_lora import ExpertStack
from tokenbus_worker.weights.sharding import Shard, WeightSlice

LM_HEAD = "lm_head.weight"
ROWS_PER_COMPARISON = 4096  # which bounds the memory that comparing an embedding takes
# transformers 5 renames these modules of Mixtral's and Granite's checkpoints, and an adapter may have either name.
RENAMED_MODULES = {".block_sparse_moe.": ".mlp.", ".router.layer.": ".router."}


@dataclass(frozen=True)
class LoraWeights:
    """One adapter's weights for one layer, whose output grows by `x @ lora_a.T @ lora_b.T`."""

    lora_a: Tensor  # [lora_rank, in_features]
    lora_b: Tensor  # [out_features, lora_rank], with the adapter's scaling multiplied in

    @property
    def lora_rank(self) -> int:
        return len(self.lora_a)

    @property
    def num_weights(self) -> int:
        return self.lora_a.numel() + self.lora_b.numel()

    def sharded(self, weight_slice: WeightSlice, in_shard: Shard) -> "LoraWeights":
        return LoraWeights(
            lora_a=self.lora_a[:, in_shard.local.start : in_shard.local.stop],
            lora_b=torch.cat([self.lora_b[span.start : span.stop : span.step] for span in weight_slice.rows]),
        )

    def padded_to(self, lora_rank: int) -> "LoraWeights":
        padding = lora_rank - self.lora_rank
        return LoraWeights(lora_a=F.pad(self.lora_a, (0, 0, 0, padding)), lora_b=F.pad(self.lora_b, (0, padding)))


class _LoraConfig(BaseModel):
    """An adapter_config.json. A feature of peft that is not listed here stores extra tensors, which are refused."""

    peft_type: Literal["LORA"]
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None
    use_rslora: bool = False
    use_dora: Literal[False] = False
    use_qalora: Literal[False] = False
    layer_replication: None = None
    alora_invocation_tokens: None = None
    arrow_config: None = None
    use_bdlora: Literal[False] | None = None
    # The other initializations change the base model's weights, unless the adapter was converted when it was saved.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    @field_validator("alpha_pattern")
    @classmethod
    def _check_patterns(cls, alphas: dict[str, float] | None) -> dict[str, float] | None:
        for pattern in alphas or {}:
            try:
                layer_pattern(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is no regular expression: {error.msg}") from None
        return alphas

    def scaling(self, layer_name: str, lora_rank: int) -> float:
        divisor = math.sqrt(lora_rank) if self.use_rslora else lora_rank
        return self._alpha(layer_name) / divisor

    def _alpha(self, layer_name: str) -> float:
        if self._targets_parameter(f"{layer_name}.weight"):  # as for a router, which is no nn.Linear
            layer_name = f"{layer_name}.weight"
        for pattern, alpha in (self.alpha_pattern or {}).items():
            if layer_pattern(pattern).fullmatch(layer_name):
                return alpha
        return self.lora_alpha

    def _targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters or [])


class LoraAdapter:
    """One adapter's tensors, from which the layers take theirs. With `rank_limits`, a wider layer is refused."""

    def __init__(
        self, name: str, config: _LoraConfig, state_dict: dict[str, Tensor], rank_limits: RankLimits | None
    ) -> None:
        self.name = name
        self._config = config
        self._rank_limits = rank_limits
        self._tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in state_dict.items()}
        self._key_by_name = {_lookup_name(key): key for key in self._tensors}
        self.unused_keys = {key for key in self._tensors if not is_skipped_tensor(key)}

    @classmethod
    def parse(cls, name: str, files: AdapterFiles, rank_limits: RankLimits | None = None) -> "LoraAdapter":
        try:
            config = _LoraConfig.model_validate_json(files.config.decode("utf-8-sig"))
            return cls(name, config, load(files.weights), rank_limits)
        except ValidationError as error:
            raise FatalError(f"the {ADAPTER_CONFIG} of the adapter {name} cannot be served: {explain(error)}") from None
        except (UnicodeError, SafetensorError) as error:
            raise FatalError(f"cannot read the adapter {name}: {error}") from None

    @classmethod
    def empty(cls) -> "LoraAdapter":
        """It targets no layer, so its weights have the LoRA rank 0 and the layer's other sizes."""
        return cls("", _LoraConfig(peft_type="LORA"), state_dict={}, rank_limits=None)

    def fused_weights(self, slices: list[WeightSlice], in_shard: Shard, is_expert: bool = False) -> LoraWeights:
        """The weights for several layers that run as one. Their LoRA ranks add up."""
        layers = [self._layer_weights(weight_slice, in_shard) for weight_slice in slices]
        for weight_slice, layer in zip(slices, layers, strict=True):
            self._check_rank(weight_slice.name, layer.lora_rank, is_expert)
        return LoraWeights(
            lora_a=torch.cat([layer.lora_a for layer in layers]),
            lora_b=torch.block_diag(*(layer.lora_b for layer in layers)),
        )

    def expert_weights(self, stack: ExpertStack, slices_by_expert: list[list[WeightSlice]]) -> list[LoraWeights]:
        """Every expert's weights. An adapter from transformers 4 has them apart, and a later one has them stacked."""
        for wrapper_name in stack.wrapper_names():
            keys = self._keys_of(wrapper_name)
            if keys and stack.fits(*(self._tensors[key] for key in keys)):
                return self._split_stack(stack, *keys)
        return [self.fused_weights(slices, stack.in_shard, is_expert=True) for slices in slices_by_expert]

    def check_all_used(self, checkpoint: Checkpoint) -> None:
        """Call once every layer has taken its weights, to refuse a tensor which none took."""
        self._drop_unchanged_copies(checkpoint)
        if self.unused_keys:
            raise FatalError(
                f"the adapter {self.name} has {min(self.unused_keys)}, which cannot be applied: only LoRA on "
                "this model's linear layers and experts is, if it has their shapes, "
                "and not on its embeddings or output head"
            )

    def _check_rank(self, layer_name: str, lora_rank: int, is_expert: bool) -> None:
        if self._rank_limits:
            self._rank_limits.check(self.name, layer_name, lora_rank, is_expert)

    def _drop_unchanged_copies(self, checkpoint: Checkpoint) -> None:
        """peft may save the embedding and the LM head with an adapter, although training has left them alone."""
        copies = []
        for key in sorted(self.unused_keys):
            if _is_in_checkpoint(self._tensors[key], key.replace(".base_layer.", "."), checkpoint):
                copies.append(key)
        head_key = self._key_by_name.get(LM_HEAD)
        is_head_tied = not checkpoint.has(LM_HEAD)
        if head_key and is_head_tied and any(_is_copy(self._tensors[head_key], self._tensors[key]) for key in copies):
            copies.append(head_key)
        for key in copies:
            self.unused_keys.remove(key)
            del self._tensors[key]

    def _keys_of(self, layer_name: str) -> tuple[str, str] | None:
        """The keys of the layer's `lora_a` and `lora_b`, if the adapter has both."""
        key_a = self._key_by_name.get(_lookup_name(f"{layer_name}.lora_A.weight"))
        key_b = self._key_by_name.get(_lookup_name(f"{layer_name}.lora_B.weight"))
        return (key_a, key_b) if key_a and key_b else None

    def _split_stack(self, stack: ExpertStack, key_a: str, key_b: str) -> list[LoraWeights]:
        self.unused_keys -= {key_a, key_b}
        module = key_a.removesuffix(".lora_A.weight").removesuffix(".base_layer")
        parameter = stack.weight_slice.name.rpartition(".")[2]
        experts = []
        for lora_a, lora_b in stack.split(self._tensors[key_a].float(), self._tensors[key_b].float()):
            self._check_rank(stack.weight_slice.name, len(lora_a), is_expert=True)
            scaling = self._config.scaling(f"{module}.{parameter}", len(lora_a))
            experts.append(LoraWeights(lora_a, lora_b * scaling).sharded(stack.weight_slice, stack.in_shard))
        return experts

    def _layer_weights(self, weight_slice: WeightSlice, in_shard: Shard) -> LoraWeights:
        """This rank's shard. Its LoRA rank is 0 if the adapter does not target the layer."""
        keys = self._keys_of(weight_slice.name)
        if keys is None:
            num_rows = sum(len(span) for span in weight_slice.rows)
            return LoraWeights(lora_a=torch.zeros(0, len(in_shard.local)), lora_b=torch.zeros(num_rows, 0))
        key_a, key_b = keys
        self.unused_keys -= {key_a, key_b}

        stored = LoraWeights(lora_a=self._tensors[key_a].float(), lora_b=self._tensors[key_b].float())
        if not _fits_layer(stored, out_features=weight_slice.out_features, in_features=in_shard.size):
            raise FatalError(
                f"the adapter {self.name} is for another model: its {weight_slice.name} has the shapes "
                f"{tuple(stored.lora_a.shape)} and {tuple(stored.lora_b.shape)}, "
                f"but the layer has {in_shard.size} inputs and {weight_slice.out_features} outputs"
            )
        scaling = self._config.scaling(key_a.removesuffix(".lora_A.weight"), stored.lora_rank)
        return LoraWeights(stored.lora_a, stored.lora_b * scaling).sharded(weight_slice, in_shard)


@dataclass(frozen=True)
class LoraLayer:
    """A layer that adapters may target. It has one matrix, or one for every expert or head."""

    weights_of: Callable[[LoraAdapter], list[LoraWeights]]  # by matrix
    num_fused: int = 1  # the stored layers that a matrix fuses, whose LoRA ranks add up
    is_expert: bool = False


def _lookup_name(key: str) -> str:
    name = canonical_name(key)
    for old, new in RENAMED_MODULES.items():
        name = name.replace(old, new)
    return name


def _is_in_checkpoint(tensor: Tensor, name: str, checkpoint: Checkpoint) -> bool:
    if tensor.dim() != 2 or not checkpoint.has(name):
        return False
    try:
        return _is_copy(tensor, checkpoint.tensor(name, tuple(tensor.shape)))
    except FatalError:  # The model's tensor is quantized, or has another shape.
        return False


def _is_copy(matrix: Tensor, original: Tensor) -> bool:
    """A trainer may have loaded the original in any float type, and saved it in another."""
    if matrix.shape != original.shape:
        return False
    chunks = list(zip(matrix.split(ROWS_PER_COMPARISON), original.split(ROWS_PER_COMPARISON), strict=True))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        if all(torch.equal(rows, original_rows.to(dtype).to(rows.dtype)) for rows, original_rows in chunks):
            return True
    return False


def _fits_layer(weights: LoraWeights, out_features: int, in_features: int) -> bool:
    return (
        weights.lora_a.numel() > 0
        and weights.lora_a.shape == (weights.lora_rank, in_features)
        and weights.lora_b.shape == (out_features, weights.lora_rank)
    )


class LoraAdapters:
    """The adapters that a worker with no slots loads at start. Their order is that of `Batch.adapter_indices`."""

    def __init__(self, folders: dict[str, Path]) -> None:
        self._adapters = [LoraAdapter.parse(name, AdapterFiles.read(name, folder)) for name, folder in folders.items()]

    def weights_for(self, layer: LoraLayer) -> list[LoraWeights]:
        """Every adapter's matrices in turn, padded to one LoRA rank. Empty if no adapter targets the layer."""
        all_weights = [weights for adapter in self._adapters for weights in layer.weights_of(adapter)]
        max_lora_rank = max((weights.lora_rank for weights in all_weights), default=0)
        if max_lora_rank == 0:
            return []
        return [weights.padded_to(max_lora_rank) for weights in all_weights]

    def check_all_used(self, checkpoint: Checkpoint) -> None:
        for adapter in self._adapters:
            adapter.check_all_used(checkpoint)
