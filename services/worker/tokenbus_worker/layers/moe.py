"""A mixture of experts (MoE): a router, the routed experts, and perhaps a shared expert that every token takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, NormParams, RoutingParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MLP
from tokenbus_worker.weights.expert_lora import ExpertStack
from tokenbus_worker.weights.sharding import Shard, WeightSlice

SIGMOID_GATE = RoutingParams(top_k=1, renormalize=False, scoring="sigmoid")


class Router:
    def __init__(
        self, loader: WeightLoader, name: str, num_experts: int, hidden_size: int, params: RoutingParams, bias: bool
    ) -> None:
        self.params = params
        self._backend = loader.backend
        self._matrix = loader.replicated(name, num_experts, hidden_size, bias)
        self._lora = loader.lora([WeightSlice.whole(name, num_experts)], Shard.whole(hidden_size))

    def __call__(self, hidden_states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Every token's expert ids and their weights."""
        logits = self._backend.logits(hidden_states, self._matrix)
        if self._lora and batch.applies_lora:
            self._lora.add_to(logits, hidden_states, batch.adapter_indices, self._backend)
        return self._backend.select_experts(logits, self.params)


class ExpertLinear:
    """A linear layer with a matrix for every expert. `slices_by_expert` has the stored layers that each one fuses."""

    def __init__(
        self, loader: WeightLoader, stack: ExpertStack, slices_by_expert: list[list[WeightSlice]], bias: bool
    ) -> None:
        self._backend = loader.backend
        self._parts = loader.experts(slices_by_expert, stack.in_shard)
        self._lora = loader.expert_lora(stack, slices_by_expert)
        self._num_experts = stack.num_experts
        self._biases = None  # an embedding, with a row for every expert
        if bias:
            biases = torch.stack([loader.fused_bias(slices) for slices in slices_by_expert])
            self._biases = self._backend.pack_matrix(biases, None)

    def __call__(self, x: Tensor, expert_ids: Tensor, batch: Batch) -> Tensor:
        output = self._backend.fused_grouped_linear(x, self._parts, expert_ids)
        if self._biases:
            self._backend.add(output, self._backend.embed(expert_ids, self._biases))
        if self._lora and batch.applies_lora:
            lora_ids = self._backend.expert_lora_ids(batch, expert_ids, self._num_experts)
            self._lora.add_to(output, x, lora_ids, self._backend)
        return output


@dataclass
class MoE(Layer):
    """Sends every token through `top_k` gated MLPs. Every rank holds a shard of every expert."""

    loader: WeightLoader
    router: Router
    gate_up_proj: ExpertLinear  # Gives [gate | up].
    down_proj: ExpertLinear
    activation: Activation
    shared_expert: MLP | None = None  # Gives this rank's part of the sum alone, so that one all-reduce serves both.
    shared_expert_gate: Router | None = None  # Gives a factor for the shared expert's output.

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        return self.forward(hidden_states, router_input=hidden_states, batch=batch)

    def forward(self, hidden_states: Tensor, router_input: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        topk_ids, topk_weights = self.router(router_input, batch)
        gate, up = self.gate_up_proj(hidden_states, topk_ids, batch).chunk(2, dim=1)
        intermediate = backend.activate(gate, up, self.activation)  # [num_tokens * top_k, intermediate_size]
        expert_outputs = self.down_proj(intermediate, topk_ids, batch)
        output = backend.moe_combine(expert_outputs, topk_weights, self.router.params.top_k)
        if self.shared_expert:
            shared_output = self.shared_expert(hidden_states, batch)
            if self.shared_expert_gate:
                _, factors = self.shared_expert_gate(hidden_states, batch)
                shared_output = backend.moe_combine(shared_output, factors, top_k=1)
            backend.add(output, shared_output)
        return self.loader.parallel_group.all_reduce(output)


@dataclass
class MlpBesideMoe(Layer):
    """Gemma 4's sum of a dense MLP and a MoE. It takes the residual itself, since every part has its own norms."""

    mlp: Layer
    mlp_pre_norm: NormParams
    mlp_post_norm: NormParams
    moe: MoE
    moe_pre_norm: NormParams
    moe_post_norm: NormParams
    router_norm: NormParams

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        backend = self.moe.loader.backend
        mlp_output = self.mlp(backend.norm(hidden_states, None, self.mlp_pre_norm), batch)
        moe_input = backend.norm(hidden_states, None, self.moe_pre_norm)
        moe_output = self.moe.forward(moe_input, backend.norm(hidden_states, None, self.router_norm), batch)
        output = backend.norm(mlp_output, None, self.mlp_post_norm)
        backend.add(output, backend.norm(moe_output, None, self.moe_post_norm))
        return output
