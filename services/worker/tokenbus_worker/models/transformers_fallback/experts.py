"""Loading the experts of a transformers MoE module as stacks, whether they are stored fused or one by one."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Matrix
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.checkpoint_names import CheckpointNames
from tokenbus_worker.weights.sharding import WeightSlice

# The attributes with which transformers describes a module of experts, and the only values that can be served.
REQUIRED_ATTRIBUTES = {"has_gate": True, "has_bias": False, "is_transposed": False, "has_post_expert_norm": False}


@dataclass(frozen=True)
class ExpertWeights:
    gate_up_proj: list[Matrix]
    down_proj: list[Matrix]


@dataclass(frozen=True)
class _ProjectionNames:
    gate: str
    up: str
    down: str


USUAL_NAMES = _ProjectionNames(gate="gate_proj", up="up_proj", down="down_proj")
MIXTRAL_NAMES = _ProjectionNames(gate="w1", up="w3", down="w2")


def load_experts(loader: WeightLoader, names: CheckpointNames, name: str, module: Any) -> ExpertWeights:
    """`name` is the name of `module` within the transformers model."""
    for attribute, required in REQUIRED_ATTRIBUTES.items():
        if getattr(module, attribute, required) != required:
            raise FatalError(f"its experts ({name}) have {attribute} = {not required}")

    gate_up_name = names.find(f"{name}.gate_up_proj")
    down_name = names.find(f"{name}.down_proj")
    if not gate_up_name or not down_name:
        return _load_separate_experts(loader, names, name, module)
    num_experts, hidden_size, intermediate_size = module.down_proj.shape
    return ExpertWeights(
        gate_up_proj=_load_fused_stack(loader, gate_up_name, (num_experts, 2 * intermediate_size, hidden_size)),
        down_proj=_load_fused_stack(loader, down_name, (num_experts, hidden_size, intermediate_size)),
    )


def check_unquantized(name: str, tensor: Tensor) -> None:
    is_fp8 = tensor.dtype.itemsize == 1
    if not tensor.is_floating_point() or is_fp8:
        raise FatalError(f"{name} is quantized, which only the matrices of linear layers may be")


def _load_fused_stack(loader: WeightLoader, stored_name: str, shape: tuple[int, int, int]) -> list[Matrix]:
    """Load one tensor of [num_experts, out_features, in_features], as a layer of one part."""

    def pack() -> list[Matrix]:
        stored = loader.checkpoint.tensor(stored_name, shape)
        check_unquantized(stored_name, stored)
        weights = stored.to(loader.device.place, loader.checkpoint.dtype)
        return [loader.backend.pack_stack([loader.quantized(weight) for weight in weights])]

    return loader.cached(("fused experts", stored_name, shape), pack)


def _load_separate_experts(loader: WeightLoader, names: CheckpointNames, name: str, module: Any) -> ExpertWeights:
    num_experts, hidden_size, intermediate_size = module.down_proj.shape
    projections = _find_projection_names(names, name)

    def expert_slice(expert_id: int, projection: str, out_features: int) -> WeightSlice:
        weight_name = f"{name}.{expert_id}.{projection}.weight"
        stored_name = names.find(weight_name) or weight_name
        return WeightSlice.whole(stored_name.removesuffix(".weight"), out_features)

    gate_up_slices = []
    down_slices = []
    for expert_id in range(num_experts):
        gate_proj = expert_slice(expert_id, projections.gate, intermediate_size)
        up_proj = expert_slice(expert_id, projections.up, intermediate_size)
        down_proj = expert_slice(expert_id, projections.down, hidden_size)
        gate_up_slices.append([gate_proj, up_proj])
        down_slices.append([down_proj])
    return ExpertWeights(
        gate_up_proj=loader.experts(gate_up_slices, loader.shard(hidden_size)),
        down_proj=loader.experts(down_slices, loader.shard(intermediate_size)),
    )


def _find_projection_names(names: CheckpointNames, name: str) -> _ProjectionNames:
    for projections in (USUAL_NAMES, MIXTRAL_NAMES):
        if names.find(f"{name}.0.{projections.gate}.weight"):
            return projections
    return USUAL_NAMES
