"""The recurrent layers, which keep a sequence's history as a fixed-size state in the state cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, DeltaNetParams, NormParams, ScanParams
from tokenbus_worker.layers.interface import CacheSizes, CacheTensors, Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class CausalConv1d(Layer):
    """A depthwise causal convolution. A sequence's state is its last `kernel_size - 1` inputs."""

    def __init__(self, loader: WeightLoader, channels: WeightSlice, kernel_size: int, bias: bool) -> None:
        self._loader = loader
        num_channels = channels.out_features
        weight = loader.parameter(f"{channels.name}.weight", num_channels, 1, kernel_size, rows=channels.rows)
        self._weight = weight[:, 0].T.contiguous()  # [kernel_size, this rank's channels]
        self._bias = loader.parameter(f"{channels.name}.bias", num_channels, rows=channels.rows) if bias else None

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        kernel_size, num_channels = self._weight.shape
        self._conv_states = self._loader.device.zeros(
            (cache_sizes.num_state_slots, kernel_size - 1, num_channels), torch.float32
        )
        return CacheTensors(states=[self._conv_states])

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        return self._loader.backend.causal_conv1d(batch, hidden_states, self._weight, self._bias, self._conv_states)


@dataclass
class ShortConv(Layer):
    """LFM2's convolution, with a multiplicative gate on its input and another on its output."""

    in_proj: Linear  # Gives [input gate | output gate | x].
    conv: CausalConv1d
    out_proj: Linear

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        return self.conv.allocate(cache_sizes)

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        backend = self.in_proj.backend
        input_gate, output_gate, x = self.in_proj(hidden_states, batch).chunk(3, dim=1)
        x = backend.activate(input_gate, x, "identity")  # With the identity, this is an elementwise product.
        x = self.conv(x, batch)
        x = backend.activate(output_gate, x, "identity")
        return self.out_proj(x, batch)


@dataclass
class GatedDeltaNet(Layer):
    """Linear attention by the gated delta rule. A sequence's state is a matrix for every value head."""

    loader: WeightLoader
    in_proj_qkvz: Linear  # Gives [q | k | v | z], where z gates the output.
    in_proj_ba: Linear  # Gives [b | a], which set a value head's update strength and decay.
    conv1d: CausalConv1d
    activation: Activation
    params: DeltaNetParams
    key_head_dim: int
    value_head_dim: int
    norm: NormParams  # An RMSNorm over every value head.
    out_proj: Linear

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        num_value_heads = len(self.params.decay_rates)
        shape = (cache_sizes.num_state_slots, num_value_heads, self.key_head_dim, self.value_head_dim)
        self._recurrent_states = self.loader.device.zeros(shape, torch.float32)
        return self.conv1d.allocate(cache_sizes) + CacheTensors(states=[self._recurrent_states])

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        z_size = self.out_proj.in_features
        qkv, z = self.in_proj_qkvz(hidden_states, batch).tensor_split([-z_size], dim=1)
        qkv = backend.activate(self.conv1d(qkv, batch), None, self.activation)
        ba = self.in_proj_ba(hidden_states, batch)
        attn_output = backend.gated_delta_rule(batch, qkv, ba, self.params, self._recurrent_states)
        by_head = attn_output.view(-1, self.value_head_dim)
        normed = backend.norm(by_head, None, self.norm).view(attn_output.shape)
        return self.out_proj(backend.activate(z, normed, "silu"), batch)


@dataclass
class Mamba2(Layer):
    """A selective state-space layer. A sequence's state is a matrix for every head."""

    loader: WeightLoader
    channels: Shard  # The features of this rank's heads.
    in_proj: Linear  # Gives [z | x | b | c | dt], where z gates the output.
    conv1d: CausalConv1d
    activation: Activation
    params: ScanParams
    state_dim: int
    norm: NormParams  # An RMSNorm over the features of all ranks.
    out_proj: Linear

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        num_heads = len(self.params.decay_rates)
        shape = (cache_sizes.num_state_slots, num_heads, self.state_dim, len(self.channels.local) // num_heads)
        self._recurrent_states = self.loader.device.zeros(shape, torch.float32)
        return self.conv1d.allocate(cache_sizes) + CacheTensors(states=[self._recurrent_states])

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        local = self.channels.local
        num_heads = len(self.params.decay_rates)
        z, xbc, dt = self.in_proj(hidden_states, batch).tensor_split([len(local), -num_heads], dim=1)
        xbc = backend.activate(self.conv1d(xbc, batch), None, self.activation)
        scanned = backend.selective_scan(batch, xbc, dt, self.params, self._recurrent_states)
        gated = backend.activate(z, scanned, "silu")
        if len(local) < self.channels.size:  # Every rank adds its features to zeros, which gathers them.
            padded = F.pad(gated, (local.start, self.channels.size - local.stop))
            gated = self.loader.parallel_group.all_reduce(padded)
        normed = backend.norm(gated, None, self.norm)
        return self.out_proj(normed[:, local.start : local.stop], batch)
