"""Bringing this rank's slices of a checkpoint into the backend's form."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Backend, KvType, Matrix
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.distributed import Ranks
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.rope import Rope
from tokenbus_worker.weights.checkpoint import Checkpoint
from tokenbus_worker.weights.cutting import join_rows, take_columns, take_rows
from tokenbus_worker.weights.lora import Adapters
from tokenbus_worker.weights.quantization.rtn import round_weight
from tokenbus_worker.weights.quantization.weight import Coded, Weight
from tokenbus_worker.weights.sharding import Part, Split


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    backend: Backend
    ranks: Ranks
    device: Device
    positions: int  # the longest sequence
    quantize: Literal["int8", "int4"] | None = None
    kv_type: KvType = "auto"
    adapters: Adapters = field(default_factory=lambda: Adapters({}))
    transposed: bool = False  # linear layers are stored as [inputs, outputs]
    _angles: dict[tuple[Rope, int], Tensor] = field(default_factory=dict)

    def split(self, size: int) -> Split:
        return Split(size, self.ranks.share(size))

    def parameter(self, name: str, *shape: int, rows: list[range] | None = None) -> Tensor:
        whole = self.checkpoint.tensor(name, shape)
        own = whole if rows is None else torch.cat([whole[each.start : each.stop] for each in rows])
        return own.to(self.device.place, torch.float32, copy=True)

    def angles(self, rope: Rope, head_size: int) -> Tensor:
        if (rope, head_size) not in self._angles:
            self._angles[rope, head_size] = rope.angles(head_size, self.positions).to(self.device.place)
        return self._angles[rope, head_size]

    def table(self, part: Part, width: int) -> Matrix:
        """An embedding or an output head. With 4 bits these would cost more quality than all the other layers."""
        weight = take_rows(self.checkpoint.linear(part.name, part.outputs, width), part.rows)
        return self.backend.matrix(self._rounded(weight, self.quantize and "int8"), None)

    def exact(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A small layer that every rank has whole, and that is never rounded."""
        return self.backend.matrix(self.checkpoint.linear(name, outputs, inputs), None)

    def by_outputs(self, parts: list[Part], inputs: int, bias: bool = False) -> Linear:
        """Several layers with one input as one. Each rank computes some of the outputs."""
        return self._linear(parts, Split(inputs, range(inputs)), bias, None)

    def by_inputs(self, name: str, outputs: int, inputs: Split, bias: bool = False) -> Linear:
        """Each rank has some of the inputs, and the ranks' results are summed."""
        return self._linear([Part.whole(name, outputs)], inputs, bias and self.ranks.rank == 0, self.ranks)

    def stack(self, members: list[list[Part]], inputs: Split) -> Matrix:
        weights = [self._weight(parts, inputs) for parts in members]
        forms = {(each.codes.shape, each.scales.shape) if isinstance(each, Coded) else None for each in weights}
        if len(forms) > 1:
            raise FatalError(
                f"{members[0][0].name} and the other experts are quantized in unlike groups; "
                "with desc_act, experts cannot be split by --tensor-parallel"
            )
        return self.backend.stack(weights)

    def _linear(self, parts: list[Part], inputs: Split, bias: bool, ranks: Ranks | None) -> Linear:
        biases = [self.parameter(f"{part.name}.bias", part.outputs, rows=part.rows) for part in parts if bias]
        matrix = self.backend.matrix(self._weight(parts, inputs), torch.cat(biases) if bias else None)
        low_rank = [self.backend.stack(factors) for factors in self.adapters.factors(parts, inputs)]
        return Linear(self.backend, matrix, low_rank, ranks)

    def _weight(self, parts: list[Part], inputs: Split) -> Weight:
        own = [take_columns(take_rows(self._read(part, inputs.size), part.rows), inputs.own) for part in parts]
        return self._rounded(join_rows(own), self.quantize)

    def _read(self, part: Part, inputs: int) -> Weight:
        if self.transposed:
            return self.checkpoint.tensor(f"{part.name}.weight", (inputs, part.outputs)).T.to(self.checkpoint.dtype)
        return self.checkpoint.linear(part.name, part.outputs, inputs)

    def _rounded(self, weight: Weight, code_type: Literal["int8", "int4"] | None) -> Weight:
        return (
            round_weight(weight.to(self.device.place), code_type)
            if code_type and isinstance(weight, Tensor)
            else weight
        )
