"""The layers whose past is a state of fixed size, in the state cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, DeltaNetParams, NormParams
from tokenbus_worker.layers.interface import CacheTensors, Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.weights.sharding import WeightSlice


class Convolution(Layer):
    def __init__(self, loader: WeightLoader, channels: WeightSlice, taps: int, bias: bool) -> None:
        name, count, rows = channels.name, channels.out_features, channels.rows
        self._loader = loader
        self._taps = loader.parameter(f"{name}.weight", count, 1, taps, rows=rows)[:, 0].T.contiguous()
        self._bias = loader.parameter(f"{name}.bias", count, rows=rows) if bias else None

    def allocate(self, blocks: int, states: int) -> CacheTensors:
        taps, channels = self._taps.shape
        self._states = self._loader.device.zeros((states, taps - 1, channels), torch.float32)
        return CacheTensors(states=[self._states])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._loader.backend.causal_conv1d(batch, x, self._taps, self._bias, self._states)


@dataclass
class GatedConvolution(Layer):
    into: Linear  # [gate before | gate after | x]
    convolution: Convolution
    out: Linear

    def allocate(self, blocks: int, states: int) -> CacheTensors:
        return self.convolution.allocate(blocks, states)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        activate, (before, after, x) = self.into.backend.activate, self.into(x, batch).chunk(3, dim=1)
        return self.out(activate(after, self.convolution(activate(before, x, "identity"), batch), "identity"), batch)


@dataclass
class GatedDeltaNet(Layer):
    loader: WeightLoader
    into: Linear  # [queries | keys | values | gate]
    gates: Linear  # [b | a]
    convolution: Convolution
    activation: Activation
    delta: DeltaNetParams
    key_size: int
    norm: NormParams  # of each value head
    out: Linear

    def allocate(self, blocks: int, states: int) -> CacheTensors:
        shape = states, len(self.delta.decay_rates), self.key_size, len(self.norm.weight)
        self._states = self.loader.device.zeros(shape, torch.float32)
        return self.convolution.allocate(blocks, states) + CacheTensors(states=[self._states])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, (qkv, gate) = (
            self.loader.backend,
            self.into(x, batch).tensor_split([-self.out.matrix.in_features], dim=1),
        )
        qkv = backend.activate(self.convolution(qkv, batch), None, self.activation)
        values = backend.gated_delta_rule(batch, qkv, self.gates(x, batch), self.delta, self._states)
        normed = backend.norm(values.view(-1, len(self.norm.weight)), None, self.norm).view(values.shape)
        return self.out(backend.activate(gate, normed, "silu"), batch)
