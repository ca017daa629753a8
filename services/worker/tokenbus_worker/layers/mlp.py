"""The dense feed-forward layers."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.linear import Linear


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
