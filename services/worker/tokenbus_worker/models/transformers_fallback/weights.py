"""Filling a skeleton from the checkpoint. Its matrices go to the backend, and what is small stays with torch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, Backend, Matrix
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.names import Names
from tokenbus_worker.weights.quantization.rtn import quantize_rtn
from tokenbus_worker.weights.sharding import WeightSlice

ROUTERS = {"gate", "router", "shared_expert_gate"}  # rounding would change their choices
EXPERT_LAYERS = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
PLAIN_EXPERTS = {"has_gate": True, "has_bias": False, "is_transposed": False, "has_post_expert_norm": False}
# torch rounds these otherwise at the end of a tensor than within it, so a row would depend on its batch.
ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


class _Table(nn.Embedding):
    """Goes beneath an embedding's own class, which may scale what this looks up."""

    backend: Backend
    matrix: Matrix

    def forward(self, input: Tensor) -> Tensor:
        return self.backend.embed(input.flatten().int().contiguous(), self.matrix).reshape(*input.shape, -1)


class Weights:
    batch: Batch  # the step under way, whose rows choose their adapters

    def __init__(self, model: Any, loader: WeightLoader) -> None:
        self._loader, self._backend, self._names = loader, loader.backend, Names(model, loader.checkpoint)
        self._tables: dict[str, Matrix] = {}
        self._wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        for name, module in model.named_modules():
            linear = type(module).forward is nn.Linear.forward
            if module is embedding and isinstance(module, nn.Embedding):
                self._embedding(name, module)
            elif module is head and linear:
                self._head(name, module)
            elif linear:
                self._linear(name, module)
            elif hasattr(module, "_apply_gate"):
                self._experts(name, module)
            elif activation := ACTIVATIONS.get(type(module).__name__):
                module.forward = partial(self._activate, activation)
            self._rest(name, module)

    def _layer(self, name: str) -> str:
        return self._names.stored(f"{name}.weight").removesuffix(".weight")

    def _table(self, name: str, module: Any) -> Matrix:
        layer, (outputs, inputs), checkpoint = self._layer(name), module.weight.shape, self._loader.checkpoint
        first = self._layer(self._names.tied[f"{name}.weight"][0].removesuffix(".weight"))
        if layer != first and not checkpoint.differ(f"{layer}.weight", f"{first}.weight"):
            layer = first
        if layer not in self._tables:
            self._tables[layer] = self._loader.embedding(WeightSlice.whole(layer, outputs), inputs)
        self._empty(module, "weight")
        return self._tables[layer]

    def _embedding(self, name: str, module: Any) -> None:
        own = type(module)
        module.__class__ = _Table if own is nn.Embedding else type(own.__name__, (own, _Table), {})
        module.backend, module.matrix = self._backend, self._table(name, module)

    def _head(self, name: str, module: Any) -> None:
        matrix = self._table(name, module)

        def forward(x: Tensor) -> Tensor:
            logits = _shaped(self._backend.logits(self._rows(x), matrix), x)
            return logits if module.bias is None else logits.add_(module.bias)

        module.forward = forward

    def _linear(self, name: str, module: Any) -> None:
        layer, (outputs, inputs), bias = self._layer(name), module.weight.shape, module.bias is not None
        if name.rpartition(".")[2] in ROUTERS and outputs < inputs and not bias:
            linear = Linear(self._backend, self._loader.replicated(layer, outputs, inputs), [], None)
        else:
            linear = self._loader.column_parallel([WeightSlice.whole(layer, outputs)], inputs, bias)
        self._empty(module, "weight", *["bias"] * bias)

        def forward(x: Tensor) -> Tensor:
            rows = self._rows(x)
            if linear.low_rank and (len(rows) != self.batch.num_tokens or ".experts." in name):
                raise FatalError(f"an adapter cannot be applied to {name}, which does not see each row once")
            return _shaped(linear(rows, self.batch), x) if len(rows) else x.new_zeros(*x.shape[:-1], outputs)

        module.forward = forward

    def _experts(self, name: str, module: Any) -> None:
        for fact, plain in PLAIN_EXPERTS.items():
            if getattr(module, fact, plain) != plain:
                raise FatalError(f"its experts ({name}) have {fact} = {not plain}")
        backend, (ups, downs) = self._backend, self._expert_stacks(name, *module.down_proj.shape)
        self._empty(module, "gate_up_proj", "down_proj")

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            choices, weights = top_k_index.flatten().int(), top_k_weights.flatten().float().contiguous()
            inner = module._apply_gate(backend.grouped_linear(self._rows(hidden_states), ups, choices))
            results = backend.grouped_linear(self._rows(inner), downs, choices)
            return _shaped(backend.moe_combine(results, weights, top_k_index.shape[-1]), hidden_states)

        module.forward = forward

    def _expert_stacks(self, name: str, count: int, width: int, inner: int) -> tuple[Matrix, Matrix]:
        loader, find = self._loader, self._names.find
        if (ups := find(f"{name}.gate_up_proj")) and (downs := find(f"{name}.down_proj")):
            return self._fused(ups, count, 2 * inner, width), self._fused(downs, count, width, inner)
        layers = next((each for each in EXPERT_LAYERS if find(f"{name}.0.{each[0]}.weight")), EXPERT_LAYERS[0])

        def part(index: int, layer: str, outputs: int) -> WeightSlice:
            own = f"{name}.{index}.{layer}.weight"
            return WeightSlice.whole((find(own) or own).removesuffix(".weight"), outputs)

        gates_and_ups = [[part(index, layer, inner) for layer in layers[:2]] for index in range(count)]
        ways_down = [[part(index, layers[2], width)] for index in range(count)]
        return loader.experts(gates_and_ups, loader.shard(width)), loader.experts(ways_down, loader.shard(inner))

    def _fused(self, stored: str, *shape: int) -> Matrix:
        loader, code_type = self._loader, self._loader.quantize
        whole = _unquantized(stored, loader.checkpoint.tensor(stored, shape))
        weights = whole.to(loader.device.place, loader.checkpoint.dtype)
        return self._backend.pack_stack([quantize_rtn(each, code_type) if code_type else each for each in weights])

    def _rest(self, name: str, module: nn.Module) -> None:
        for part, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            own, new, parameter = f"{name}.{part}".lstrip("."), old, isinstance(old, nn.Parameter)
            # Random weights have no buffers, and transformers too keeps its own values for those that are missing.
            if old.is_meta or (not parameter and own in self._names.tied and self._names.find(own)):
                stored = self._names.stored(own)
                new = self._loader.checkpoint.tensor(stored, tuple(old.shape))
                new = _unquantized(stored, new) if old.is_floating_point() else new
            wide = old.is_floating_point() and any(each in own for each in self._wide)
            new = new.to(self._loader.device.place, torch.float32 if wide else old.dtype, copy=True)
            setattr(module, part, nn.Parameter(new, requires_grad=False) if parameter else new)

    def _empty(self, module: nn.Module, *parts: str) -> None:
        """Modelling code may ask a weight for its type and device. If it computes with one, it fails at start-up."""
        for part in parts:
            nothing = torch.empty(0, dtype=self._backend.dtype, device=self._loader.device.place)
            setattr(module, part, nn.Parameter(nothing, requires_grad=False))

    def _activate(self, activation: Activation, x: Tensor) -> Tensor:
        return _shaped(self._backend.activate(self._rows(x), None, activation), x).to(x.dtype) if x.numel() else x

    def _rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]).to(self._backend.dtype).contiguous()


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows.contiguous().view(*like.shape[:-1], -1)


def _unquantized(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.dtype.itemsize == 1:
        raise FatalError(f"{name} is quantized, which only the matrices of linear layers may be")
    return tensor
