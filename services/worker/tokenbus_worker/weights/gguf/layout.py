"""Where llama.cpp's converter puts each of transformers' tensors, and how it changes the order and the values."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.model.gguf.reader import GgufFile, GgufTensor

EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
LAYER = re.compile(r"^blk\.(\d+)\.")
RENAMED_SUFFIXES = {".dt_bias": ".dt_proj.bias"}
# For a tensor that the converter may have fused with others: the fused tensor's kind, and the section's index.
FUSED_SECTIONS = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", 1),
    "attn_v": ("attn_qkv", 2),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", 1),
}
ROPE_KINDS = ("rope_freqs", "rope_factors_long", "rope_factors_short")  # The config is made from these.
QKV_KINDS = ("attn_q", "attn_k", "attn_v", "attn_qkv")
OFFSET_NORM_ARCHITECTURES = ("gemma3", "qwen35")  # Their checkpoints hold a norm's weight minus 1, and GGUF the weight.


@dataclass(frozen=True)
class Location:
    """One of transformers' tensors within a stored one. Rows are entries of the first dimension."""

    tensor: GgufTensor
    shape: tuple[int, ...]  # without the dimension of the experts
    first_row: int = 0  # counted across the experts
    row_order: Tensor | None = None  # for each of transformers' rows, the stored one, counted from `first_row`
    column_order: Tensor | None = None  # likewise for columns
    restore_values: Callable[[Tensor], Tensor] | None = None


class GgufLayout:
    def __init__(self, file: GgufFile, config: dict[str, Any]) -> None:
        self._file = file
        self._config = config
        self._architecture = file.require("general.architecture", str)
        architecture = next(each for each, name in MODEL_ARCH_NAMES.items() if name == self._architecture)
        self._names = get_tensor_name_map(architecture, config["num_hidden_layers"])
        self.tensors = [tensor for tensor in file.tensors.values() if self._is_in_decoder(tensor.name)]
        self._check_nothing_is_ignored()

    def locate(self, name: str) -> Location | None:
        for suffix, replacement in RENAMED_SUFFIXES.items():
            name = name.replace(suffix, replacement)
        stored_name = self._names.get_name(EXPERT.sub("", name), try_suffixes=(".weight", ".bias"))
        if stored_name is None:
            return None
        expert = EXPERT.search(name)
        location = self._find_rows(stored_name, expert_id=int(expert[1]) if expert else None)
        return location and self._undo_changes(location, _kind(stored_name))

    def _find_rows(self, stored_name: str, expert_id: int | None) -> Location | None:
        kind = _kind(stored_name)
        tensor = self._file.tensors.get(stored_name)
        section = None
        if tensor is None and kind in FUSED_SECTIONS:
            fused_kind, section = FUSED_SECTIONS[kind]
            tensor = self._file.tensors.get(stored_name.replace(kind, fused_kind))
        if tensor is None:
            return None

        location = Location(tensor, tensor.shape)
        if expert_id is not None:
            if len(tensor.shape) != 3 or expert_id >= tensor.shape[0]:
                return None
            location = Location(tensor, tensor.shape[1:], first_row=expert_id * tensor.shape[1])
        if section is None:
            return location
        num_rows, *row_shape = location.shape
        sizes = self._qkv_sizes() if kind in QKV_KINDS else [num_rows // 2] * 2
        if sum(sizes) != num_rows:
            return None
        return Location(tensor, (sizes[section], *row_shape), first_row=location.first_row + sum(sizes[:section]))

    def _qkv_sizes(self) -> list[int]:
        head_dim = self._config["head_dim"]
        q_size = self._config["num_attention_heads"] * head_dim
        if self._architecture == "qwen35":  # Every head has a gate beside its query.
            q_size *= 2
        kv_size = self._config["num_key_value_heads"] * head_dim
        return [q_size, kv_size, kv_size]

    def _undo_changes(self, location: Location, kind: str) -> Location:
        if self._architecture == "llama" and kind in ("attn_q", "attn_k"):
            # llama.cpp rotates adjacent dims of a head, and transformers pairs its first half with its second.
            num_heads = self._config["num_attention_heads" if kind == "attn_q" else "num_key_value_heads"]
            order = torch.arange(num_heads * self._config["head_dim"]).view(num_heads, -1, 2).transpose(1, 2)
            return replace(location, row_order=order.flatten())
        if self._architecture in OFFSET_NORM_ARCHITECTURES and kind.endswith("norm") and kind != "ssm_norm":
            return replace(location, restore_values=lambda weight: weight - 1)
        if self._architecture == "qwen35":
            return self._undo_delta_net_changes(location, kind)
        return location

    def _undo_delta_net_changes(self, location: Location, kind: str) -> Location:
        config = self._config
        num_key_heads = config["linear_num_key_heads"]
        num_value_heads = config["linear_num_value_heads"]
        if kind == "ssm_a":  # holds -exp(A_log)
            location = replace(location, restore_values=lambda rates: (-rates).log())
        if num_value_heads == num_key_heads:
            return location

        # In transformers, adjacent value heads share a key head. In llama.cpp, they take the key heads in turn.
        heads = torch.arange(num_value_heads).view(-1, num_key_heads).T.flatten()
        values = torch.arange(num_value_heads * config["linear_value_head_dim"]).view(num_value_heads, -1)
        values = values[heads].flatten()
        qk_size = 2 * num_key_heads * config["linear_key_head_dim"]
        if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return replace(location, row_order=heads)
        if kind == "attn_gate":
            return replace(location, row_order=values)
        if kind in ("attn_qkv", "ssm_conv1d"):
            return replace(location, row_order=torch.cat([torch.arange(qk_size), qk_size + values]))
        if kind == "ssm_out":
            return replace(location, column_order=values)
        return location

    def _is_in_decoder(self, stored_name: str) -> bool:
        """Multi-token prediction layers follow the decoder's."""
        layer = LAYER.match(stored_name)
        return layer is None or int(layer[1]) < self._config["num_hidden_layers"]

    def _check_nothing_is_ignored(self) -> None:
        """Leaving out a tensor that llama.cpp applies, such as a further scale, would give wrong output."""
        known_kinds = {_kind(stored_name) for _, stored_name in self._names.mapping.values()}
        known_kinds |= {fused_kind for fused_kind, _ in FUSED_SECTIONS.values()} | set(ROPE_KINDS)
        biased_kinds = known_kinds - {"output"} if self._architecture == "gpt2" else self._biased_kinds()
        for tensor in self.tensors:
            kind = _kind(tensor.name)
            if kind not in (biased_kinds if tensor.name.endswith(".bias") else known_kinds):
                raise FatalError(
                    f"{tensor.path} cannot be served: it has {tensor.name[:200]}, "
                    f"which is no part of a {self._config['model_type']} model"
                )

    def _biased_kinds(self) -> set[str]:
        config = self._config
        kinds = {"ssm_dt"}
        if config["model_type"] == "qwen2":
            kinds |= set(QKV_KINDS)
        elif config["attention_bias"] and config["model_type"] not in ("mixtral", "phi3", "lfm2"):
            kinds |= {*QKV_KINDS, "attn_output"}
        if config.get("mlp_bias"):
            kinds |= {"ffn_gate", "ffn_up", "ffn_down"}
        if config.get("conv_bias"):
            kinds |= {"shortconv.conv", "shortconv.in_proj", "shortconv.out_proj"}
        return kinds


def _kind(stored_name: str) -> str:
    """Such as "attn_q" for "blk.3.attn_q.weight"."""
    return LAYER.sub("", stored_name).removesuffix(".weight").removesuffix(".bias")
