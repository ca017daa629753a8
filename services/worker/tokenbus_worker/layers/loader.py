"""Bringing this rank's slices of a checkpoint into the backend's form."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Backend, KVCacheDtype, Matrix
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.rope import Rope
from tokenbus_worker.weights.checkpoint import Checkpoint
from tokenbus_worker.weights.cutting import join_rows, take_columns, take_rows
from tokenbus_worker.weights.lora import LoraAdapters
from tokenbus_worker.weights.quantization.rtn import quantize_rtn
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight
from tokenbus_worker.weights.sharding import Shard, WeightSlice


@dataclass(frozen=True)
class WeightLoader:
    checkpoint: Checkpoint
    backend: Backend
    parallel_group: ParallelGroup
    device: Device
    max_seq_len: int  # the longest sequence
    quantize: Literal["int8", "int4"] | None = None
    kv_cache_dtype: KVCacheDtype = "auto"
    adapters: LoraAdapters = field(default_factory=lambda: LoraAdapters({}))
    transposed: bool = False  # linear layers are stored as [inputs, outputs]
    _angles: dict[tuple[Rope, int], Tensor] = field(default_factory=dict)

    def shard(self, size: int) -> Shard:
        return Shard(size, self.parallel_group.shard_range(size))

    def parameter(self, name: str, *shape: int, rows: list[range] | None = None) -> Tensor:
        whole = self.checkpoint.tensor(name, shape)
        own = whole if rows is None else torch.cat([whole[each.start : each.stop] for each in rows])
        return own.to(self.device.place, torch.float32, copy=True)

    def cos_sin_cache(self, rope: Rope, head_size: int) -> Tensor:
        if (rope, head_size) not in self._angles:
            self._angles[rope, head_size] = rope.angles(head_size, self.max_seq_len).to(self.device.place)
        return self._angles[rope, head_size]

    def embedding(self, part: WeightSlice, width: int) -> Matrix:
        """An embedding or an output head. With 4 bits these would cost more quality than all the other layers."""
        weight = take_rows(self.checkpoint.linear(part.name, part.out_features, width), part.rows)
        return self.backend.pack_matrix(self._rounded(weight, self.quantize and "int8"), None)

    def replicated(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A small layer that every rank has whole, and that is never rounded."""
        return self.backend.pack_matrix(self.checkpoint.linear(name, outputs, inputs), None)

    def column_parallel(self, parts: list[WeightSlice], inputs: int, bias: bool = False) -> Linear:
        """Several layers with one input as one. Each rank computes some of the outputs."""
        return self._linear(parts, Shard(inputs, range(inputs)), bias, None)

    def row_parallel(self, name: str, outputs: int, inputs: Shard, bias: bool = False) -> Linear:
        """Each rank has some of the inputs, and the ranks' results are summed."""
        return self._linear(
            [WeightSlice.whole(name, outputs)], inputs, bias and self.parallel_group.rank == 0, self.parallel_group
        )

    def experts(self, members: list[list[WeightSlice]], inputs: Shard) -> Matrix:
        weights = [self._weight(parts, inputs) for parts in members]
        forms = {
            (each.codes.shape, each.scales.shape) if isinstance(each, QuantizedWeight) else None for each in weights
        }
        if len(forms) > 1:
            raise FatalError(
                f"{members[0][0].name} and the other experts are quantized in unlike groups; "
                "with desc_act, experts cannot be split by --tensor-parallel"
            )
        return self.backend.pack_stack(weights)

    def _linear(self, parts: list[WeightSlice], inputs: Shard, bias: bool, ranks: ParallelGroup | None) -> Linear:
        biases = [self.parameter(f"{part.name}.bias", part.out_features, rows=part.rows) for part in parts if bias]
        matrix = self.backend.pack_matrix(self._weight(parts, inputs), torch.cat(biases) if bias else None)
        low_rank = [self.backend.pack_stack(factors) for factors in self.adapters.factors(parts, inputs)]
        return Linear(self.backend, matrix, low_rank, ranks)

    def _weight(self, parts: list[WeightSlice], inputs: Shard) -> Weight:
        own = [take_columns(take_rows(self._read(part, inputs.size), part.rows), inputs.local) for part in parts]
        return self._rounded(join_rows(own), self.quantize)

    def _read(self, part: WeightSlice, inputs: int) -> Weight:
        if self.transposed:
            return self.checkpoint.tensor(f"{part.name}.weight", (inputs, part.out_features)).T.to(
                self.checkpoint.dtype
            )
        return self.checkpoint.linear(part.name, part.out_features, inputs)

    def _rounded(self, weight: Weight, code_type: Literal["int8", "int4"] | None) -> Weight:
        return (
            quantize_rtn(weight.to(self.device.place), code_type)
            if code_type and isinstance(weight, Tensor)
            else weight
        )
