"""Loading a skeleton's weights, and patching its modules to compute through the backend.

Embeddings, linear layers and experts move to the backend. Small parameters, such as those of norms, stay with torch.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, Backend, Matrix
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.checkpoint_names import CheckpointNames
from tokenbus_worker.models.transformers_fallback.experts import check_unquantized, load_experts
from tokenbus_worker.weights.sharding import WeightSlice

# Routers are never quantized, because the error would change which experts they choose.
ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}
# torch rounds these activations differently at the end of a tensor, so a token's result would depend on its batch.
PATCHED_ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


class _BackendEmbedding(nn.Embedding):
    """Replaces nn.Embedding as the base of a model's embedding class, whose `forward` may scale the result."""

    backend: Backend
    matrix: Matrix

    def forward(self, input: Tensor) -> Tensor:
        token_ids = input.flatten().int().contiguous()
        return self.backend.embed(token_ids, self.matrix).reshape(*input.shape, -1)


class ModulePatcher:
    # The caller sets the batch before every forward pass, and the patched linear layers read its adapter indices.
    batch: Batch

    def __init__(self, hf_model: Any, loader: WeightLoader) -> None:
        self._hf_model = hf_model
        self._loader = loader
        self._backend = loader.backend
        self._names = CheckpointNames(hf_model, loader.checkpoint)
        self._vocab_matrices: dict[str, Matrix] = {}  # By stored name, so that tied weights are loaded once.
        self._fp32_modules = getattr(hf_model, "_keep_in_fp32_modules_strict", None) or ()

    def patch_all(self) -> None:
        embed_tokens = self._hf_model.get_input_embeddings()
        lm_head = self._hf_model.get_output_embeddings()
        for name, module in self._hf_model.named_modules():
            is_plain_linear = type(module).forward is nn.Linear.forward
            is_experts = hasattr(module, "_apply_gate")
            if module is embed_tokens and isinstance(module, nn.Embedding):
                self._patch_embedding(name, module)
            elif module is lm_head and is_plain_linear:
                self._patch_lm_head(name, module)
            elif is_plain_linear:
                self._patch_linear(name, module)
            elif is_experts:
                self._patch_experts(name, module)
            elif activation := PATCHED_ACTIVATIONS.get(type(module).__name__):
                module.forward = partial(self._activation_forward, activation)
            self._load_remaining_tensors(name, module)

    def _patch_embedding(self, name: str, module: Any) -> None:
        original_class = type(module)
        if original_class is nn.Embedding:
            module.__class__ = _BackendEmbedding
        else:
            module.__class__ = type(original_class.__name__, (original_class, _BackendEmbedding), {})
        module.backend = self._backend
        module.matrix = self._load_vocab_matrix(name, module)
        self._clear_parameter(module, "weight")

    def _patch_lm_head(self, name: str, module: Any) -> None:
        matrix = self._load_vocab_matrix(name, module)
        self._clear_parameter(module, "weight")

        def forward(x: Tensor) -> Tensor:
            logits = _unflatten(self._backend.logits(self._flatten(x), matrix), like=x)
            return logits if module.bias is None else logits.add_(module.bias)

        module.forward = forward

    def _load_vocab_matrix(self, name: str, module: Any) -> Matrix:
        """The weight of the token embedding or of the LM head."""
        stored_name = self._names.resolve(f"{name}.weight")
        first_tied_name = self._names.resolve(self._names.tied_names[f"{name}.weight"][0])
        if stored_name != first_tied_name and not self._loader.checkpoint.are_untied(stored_name, first_tied_name):
            stored_name = first_tied_name
        if stored_name not in self._vocab_matrices:
            vocab_size, hidden_size = module.weight.shape
            weight_slice = WeightSlice.whole(stored_name.removesuffix(".weight"), vocab_size)
            self._vocab_matrices[stored_name] = self._loader.embedding(weight_slice, hidden_size)
        return self._vocab_matrices[stored_name]

    def _patch_linear(self, name: str, module: Any) -> None:
        linear = self._load_linear(name, module)
        out_features = module.weight.shape[0]
        self._clear_parameter(module, "weight")
        if module.bias is not None:
            self._clear_parameter(module, "bias")

        def refuse_lora() -> None:
            nonlocal linear
            if linear.lora:
                cause = f"an adapter cannot be applied to {name}, which does not see each row once"
                self._loader.refuse_lora(linear.lora, cause)
                linear = replace(linear, lora=None)

        if ".experts." in name:
            refuse_lora()

        def forward(x: Tensor) -> Tensor:
            rows = self._flatten(x)
            if len(rows) != self.batch.num_tokens:
                refuse_lora()
            if len(rows) == 0:
                return x.new_zeros(*x.shape[:-1], out_features)
            return _unflatten(linear(rows, self.batch), like=x)

        module.forward = forward

    def _load_linear(self, name: str, module: Any) -> Linear:
        layer_name = self._names.resolve(f"{name}.weight").removesuffix(".weight")
        out_features, in_features = module.weight.shape
        has_bias = module.bias is not None
        is_router = name.rpartition(".")[2] in ROUTER_NAMES and out_features < in_features and not has_bias
        if is_router:
            return Linear(self._backend, [self._loader.replicated(layer_name, out_features, in_features)])
        return self._loader.column_parallel([WeightSlice.whole(layer_name, out_features)], in_features, bias=has_bias)

    def _patch_experts(self, name: str, module: Any) -> None:
        backend = self._backend
        experts = load_experts(self._loader, self._names, name, module)
        self._clear_parameter(module, "gate_up_proj")
        self._clear_parameter(module, "down_proj")

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            top_k = top_k_index.shape[-1]
            topk_ids = top_k_index.flatten().int()
            topk_weights = top_k_weights.flatten().float().contiguous()
            gate_up = backend.fused_grouped_linear(self._flatten(hidden_states), experts.gate_up_proj, topk_ids)
            intermediate = self._flatten(module._apply_gate(gate_up))
            expert_outputs = backend.fused_grouped_linear(intermediate, experts.down_proj, topk_ids)
            return _unflatten(backend.moe_combine(expert_outputs, topk_weights, top_k), like=hidden_states)

        module.forward = forward

    def _activation_forward(self, activation: Activation, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x
        output = self._backend.activate(self._flatten(x), None, activation)
        return _unflatten(output, like=x).to(x.dtype)

    def _load_remaining_tensors(self, module_name: str, module: nn.Module) -> None:
        """Load the parameters and buffers that stay with torch, and move them to the device."""
        for attribute, current in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            name = f"{module_name}.{attribute}".lstrip(".")
            is_parameter = isinstance(current, nn.Parameter)
            tensor = current
            if current.is_meta or (not is_parameter and self._is_stored_buffer(name)):
                tensor = self._read_tensor(name, like=current)
            keep_in_fp32 = current.is_floating_point() and any(pattern in name for pattern in self._fp32_modules)
            dtype = torch.float32 if keep_in_fp32 else current.dtype
            tensor = tensor.to(self._loader.device.place, dtype, copy=True)
            setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def _is_stored_buffer(self, name: str) -> bool:
        """Any other buffer keeps its computed value, as it does in transformers. Random weights have no buffers."""
        is_in_state_dict = name in self._names.tied_names
        return is_in_state_dict and self._names.find(name) is not None

    def _read_tensor(self, name: str, like: Tensor) -> Tensor:
        stored_name = self._names.resolve(name)
        tensor = self._loader.checkpoint.tensor(stored_name, tuple(like.shape))
        if like.is_floating_point():
            check_unquantized(stored_name, tensor)
        return tensor

    def _clear_parameter(self, module: nn.Module, attribute: str) -> None:
        """Leave an empty tensor, whose dtype and device modelling code may read. Any other use fails at start-up."""
        empty = torch.empty(0, dtype=self._backend.dtype, device=self._loader.device.place)
        setattr(module, attribute, nn.Parameter(empty, requires_grad=False))

    def _flatten(self, x: Tensor) -> Tensor:
        """[..., num_features] to the contiguous [num_rows, num_features] that the backend takes."""
        return x.reshape(-1, x.shape[-1]).to(self._backend.dtype).contiguous()


def _unflatten(rows: Tensor, like: Tensor) -> Tensor:
    """[num_rows, num_features] to the leading dimensions of `like`."""
    return rows.contiguous().view(*like.shape[:-1], -1)
