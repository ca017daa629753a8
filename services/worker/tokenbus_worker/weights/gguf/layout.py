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
EXPERT_STACK = re.compile(r"model\.layers\.(\d+)(?:\.\w+)?\.experts\.(gate|up|down)_proj\.(\w+)")
LAYER = re.compile(r"^blk\.(\d+)\.")
# How a name must change before the gguf package knows it.
RENAMES = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.router\.scale$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".mlp.experts.down_proj.scale",
}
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
DELTA_NET_ARCHITECTURES = ("qwen35", "qwen35moe")
# Their checkpoints hold a norm's weight minus 1, and GGUF the weight.
OFFSET_NORM_ARCHITECTURES = ("gemma3", *DELTA_NET_ARCHITECTURES)
ADJACENT_ROPE_ARCHITECTURES = ("llama", "granite", "granitehybrid", "granitemoe", "mistral3", "smollm3")
GEMMA4_SCALES = ("ffn_gate_inp.scale", "ffn_down_exps.scale")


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
        stored_name = self._stored_name(EXPERT.sub("", name))
        if stored_name is None:
            return None
        expert = EXPERT.search(name)
        location = self._find_rows(stored_name, expert_id=int(expert[1]) if expert else None)
        return location and self._undo_changes(location, _kind(stored_name))

    def _stored_name(self, name: str) -> str | None:
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if EXPERT_STACK.fullmatch(name):
            return EXPERT_STACK.sub(r"blk.\1.ffn_\2_exps.\3", name)
        # Granite's shared MLP is stored as a shared expert if there are others, and else as the layer's MLP.
        name = name.replace(
            ".shared_mlp.", ".mlp.shared_experts." if self._config.get("num_local_experts") else ".mlp."
        )
        return self._names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))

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
            num_dims = 2 if stored_name.endswith(".bias") else 3
            if len(tensor.shape) != num_dims or expert_id >= tensor.shape[0]:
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
        if self._architecture in DELTA_NET_ARCHITECTURES:  # Every head has a gate beside its query.
            q_size *= 2
        kv_size = self._config["num_key_value_heads"] * head_dim
        return [q_size, kv_size, kv_size]

    def _undo_changes(self, location: Location, kind: str) -> Location:
        if self._architecture in ADJACENT_ROPE_ARCHITECTURES and kind in ("attn_q", "attn_k"):
            # llama.cpp rotates adjacent dims of a head, and transformers pairs its first half with its second.
            num_heads = self._config["num_attention_heads" if kind == "attn_q" else "num_key_value_heads"]
            order = torch.arange(num_heads * self._config["head_dim"]).view(num_heads, -1, 2).transpose(1, 2)
            return replace(location, row_order=order.flatten())
        if self._architecture in OFFSET_NORM_ARCHITECTURES and kind.endswith("norm") and kind != "ssm_norm":
            return replace(location, restore_values=lambda weight: weight - 1)
        if kind == "ssm_a":  # holds -exp(A_log)
            location = replace(location, restore_values=lambda rates: (-rates).log())
        if self._architecture in DELTA_NET_ARCHITECTURES:
            return self._undo_delta_net_changes(location, kind)
        return location

    def _undo_delta_net_changes(self, location: Location, kind: str) -> Location:
        config = self._config
        num_key_heads = config["linear_num_key_heads"]
        num_value_heads = config["linear_num_value_heads"]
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
        if self._architecture == "gemma4":
            known_kinds |= set(GEMMA4_SCALES)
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
        kinds = {"ssm_dt", "exp_probs_b"}
        if config["model_type"] in ("qwen2", "glm4_moe"):
            kinds |= set(QKV_KINDS)
        elif config["model_type"] == "deepseek_v3" and config["attention_bias"]:
            kinds |= {"attn_q_a", "attn_kv_a_mqa", "attn_output"}
        elif config["attention_bias"] and config["model_type"] not in ("mixtral", "phi3", "lfm2", "ministral3"):
            kinds |= {*QKV_KINDS, "attn_output"}
        if config["model_type"] == "gpt_oss":
            kinds |= {"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}
        if config.get("mamba_conv_bias"):
            kinds |= {"ssm_conv1d"}
        if config.get("mamba_proj_bias"):
            kinds |= {"ssm_in", "ssm_out"}
        if config.get("mlp_bias"):
            kinds |= {"ffn_gate", "ffn_up", "ffn_down"}
        if config.get("conv_bias"):
            kinds |= {"shortconv.conv", "shortconv.in_proj", "shortconv.out_proj"}
        return kinds


def _kind(stored_name: str) -> str:
    """Such as "attn_q" for "blk.3.attn_q.weight"."""
    return LAYER.sub("", stored_name).removesuffix(".weight").removesuffix(".bias")
