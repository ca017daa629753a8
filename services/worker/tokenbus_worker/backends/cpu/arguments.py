"""Turning tensors and parameters into the structs that the kernels take.

A struct holds addresses, not references, so its tensors must be kept alive for as long as it is used.
"""

from types import ModuleType
from typing import Any, get_args

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    NormParams,
    RopeParams,
    RoutingParams,
    ScanParams,
)

Struct = Any  # an instance of a class that kernels/module.cpp binds
NULL = 0
UNLIMITED_WINDOW = 1 << 31  # above every int32 position


def address(tensor: Tensor | None) -> int:
    return NULL if tensor is None else tensor.data_ptr()


class ArgumentBuilder:
    """Builds the structs of one extension module. Each module has classes of its own, and refuses another's."""

    def __init__(self, kernels: ModuleType) -> None:
        self._kernels = kernels
        self._absent_rows = kernels.Rows(data=NULL, stride=0)
        self.activations = {name: kernels.Activation[name.upper()] for name in get_args(Activation)}

    def rows(self, x: Tensor | None) -> Struct:
        if x is None:
            return self._absent_rows
        return self._kernels.Rows(data=x.data_ptr(), stride=x.stride()[0])

    def batch(self, batch: Batch) -> Struct:
        return self._kernels.BatchArgs(
            num_tokens=batch.num_tokens,
            slots=batch.slots.data_ptr(),
            positions=batch.positions.data_ptr(),
            rope_offsets=batch.rope_offsets.data_ptr(),
            state_slots=batch.state_slots.data_ptr(),
            token_ids=batch.token_ids.data_ptr(),
            block_tables=batch.block_tables.data_ptr(),
            slot_stride=batch.token_ids.stride()[0],
        )

    def norm(self, params: NormParams) -> Struct:
        return self._kernels.NormParams(
            weight=params.weight.data_ptr(),
            bias=address(params.bias),
            epsilon=params.epsilon,
        )

    def rope(self, params: RopeParams) -> Struct:
        cos_sin_cache = params.cos_sin_cache
        return self._kernels.RopeParams(
            cos_sin_cache=address(cos_sin_cache),
            rotary_dim=0 if cos_sin_cache is None else cos_sin_cache.shape[1],
            q_norm_weight=address(params.q_norm_weight),
            k_norm_weight=address(params.k_norm_weight),
            v_norm_weight=address(params.v_norm_weight),
            epsilon=params.epsilon,
            q_scales=address(params.q_scales),
        )

    def attention(self, params: AttentionParams) -> Struct:
        return self._kernels.AttentionParams(
            scale=params.scale,
            sliding_window=params.sliding_window or UNLIMITED_WINDOW,
            softcap=params.softcap or 0.0,
            sinks=address(params.sinks),
            is_bidirectional=params.is_bidirectional,
        )

    def routing(self, params: RoutingParams, num_experts: int) -> Struct:
        return self._kernels.RoutingParams(
            num_experts=num_experts,
            top_k=params.top_k,
            renormalize=params.renormalize,
            has_sigmoid_scores=params.scoring == "sigmoid",
            selection_bias=address(params.selection_bias),
            expert_scales=address(params.expert_scales),
            num_groups=params.num_groups,
            top_k_groups=params.top_k_groups,
        )

    def conv1d(self, weight: Tensor, bias: Tensor | None, states: Tensor) -> Struct:
        kernel_size, num_channels = weight.shape
        return self._kernels.Conv1dParams(
            weight=weight.data_ptr(),
            bias=address(bias),
            kernel_size=kernel_size,
            num_channels=num_channels,
            states=states.data_ptr(),
        )

    def delta_net(self, params: DeltaNetParams, states: Tensor) -> Struct:
        _, num_value_heads, key_dim, value_dim = states.shape
        return self._kernels.DeltaNetParams(
            decay_rates=params.decay_rates.data_ptr(),
            dt_bias=params.dt_bias.data_ptr(),
            num_key_heads=params.num_key_heads,
            num_value_heads=num_value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            states=states.data_ptr(),
        )

    def scan(self, params: ScanParams, states: Tensor) -> Struct:
        _, num_heads, state_dim, head_dim = states.shape
        return self._kernels.ScanParams(
            decay_rates=params.decay_rates.data_ptr(),
            dt_bias=params.dt_bias.data_ptr(),
            skip=params.skip.data_ptr(),
            num_heads=num_heads,
            state_dim=state_dim,
            head_dim=head_dim,
            states=states.data_ptr(),
        )
