"""The feed-forward layers: a dense MLP, and a mixture of experts (MoE)."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, Matrix
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader


@dataclass
class MLP(Layer):
    """A gated MLP, such as Llama's SwiGLU."""

    gate_up_proj: Linear  # Gives [gate | up].
    down_proj: Linear
    activation: Activation

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        gate, up = self.gate_up_proj(hidden_states, batch).chunk(2, dim=1)
        intermediate = self.gate_up_proj.backend.activate(gate, up, self.activation)
        return self.down_proj(intermediate, batch)


@dataclass
class UngatedMLP(Layer):
    """Two linear layers with an activation between them, as in GPT-2."""

    up_proj: Linear
    down_proj: Linear
    activation: Activation

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        up = self.up_proj(hidden_states, batch)
        intermediate = self.up_proj.backend.activate(up, None, self.activation)
        return self.down_proj(intermediate, batch)


@dataclass
class MoE(Layer):
    """Sends every token through `top_k` gated MLPs. Every rank holds a shard of every expert."""

    loader: WeightLoader
    router: Matrix
    # Each has parts as a `Linear` does, and a part is a stack with a matrix for every expert.
    gate_up_proj: list[Matrix]  # Gives [gate | up].
    down_proj: list[Matrix]
    activation: Activation
    top_k: int
    renormalize: bool  # Whether the weights of a token's experts are scaled to sum to 1.

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        router_logits = backend.logits(hidden_states, self.router)
        topk_ids, topk_weights = backend.topk_softmax(router_logits, self.top_k, self.renormalize)
        gate, up = backend.fused_grouped_linear(hidden_states, self.gate_up_proj, topk_ids).chunk(2, dim=1)
        intermediate = backend.activate(gate, up, self.activation)  # [num_tokens * top_k, intermediate_size]
        expert_outputs = backend.fused_grouped_linear(intermediate, self.down_proj, topk_ids)
        output = backend.moe_combine(expert_outputs, topk_weights, self.top_k)
        return self.loader.parallel_group.all_reduce(output)
