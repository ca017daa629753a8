"""The layers that treat each row by itself: an MLP, and a mixture of them."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, Matrix
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import Loader


@dataclass
class Mlp(Layer):
    up: Linear  # with twice the outputs that `down` takes, it is [gate | up]
    down: Linear
    activation: Activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        wide, width = self.up(x, batch), self.down.matrix.inputs
        gate, up = wide.split(width, dim=1) if wide.shape[1] > width else (wide, None)
        return self.down(self.up.backend.activate(gate, up, self.activation), batch)


@dataclass
class Experts(Layer):
    """Every rank has a slice of every expert."""

    loader: Loader
    router: Matrix
    ups: Matrix  # each [gate | up]
    downs: Matrix
    activation: Activation
    chosen: int  # for each row
    normalize: bool

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        choices, weights = backend.route(backend.logits(x, self.router), self.chosen, self.normalize)
        gate, up = backend.linear_by_choice(x, self.ups, choices).chunk(2, dim=1)
        results = backend.linear_by_choice(backend.activate(gate, up, self.activation), self.downs, choices)
        return self.loader.ranks.sum(backend.blend(results, weights, self.chosen))
