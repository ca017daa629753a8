"""The layers that treat each row by itself: an MLP, and a mixture of them."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, Matrix
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader


@dataclass
class MLP(Layer):
    up: Linear  # with twice the outputs that `down` takes, it is [gate | up]
    down: Linear
    activation: Activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        wide, width = self.up(x, batch), self.down.matrix.in_features
        gate, up = wide.split(width, dim=1) if wide.shape[1] > width else (wide, None)
        return self.down(self.up.backend.activate(gate, up, self.activation), batch)


@dataclass
class MoE(Layer):
    """Every rank has a slice of every expert."""

    loader: WeightLoader
    router: Matrix
    ups: Matrix  # each [gate | up]
    downs: Matrix
    activation: Activation
    chosen: int  # for each row
    normalize: bool

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        choices, weights = backend.topk_softmax(backend.logits(x, self.router), self.chosen, self.normalize)
        gate, up = backend.grouped_linear(x, self.ups, choices).chunk(2, dim=1)
        results = backend.grouped_linear(backend.activate(gate, up, self.activation), self.downs, choices)
        return self.loader.parallel_group.all_reduce(backend.moe_combine(results, weights, self.chosen))
