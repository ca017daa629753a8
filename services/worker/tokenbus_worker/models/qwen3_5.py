"""Qwen3.5's text model: gated delta nets, with gated attention in some layers."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from tokenbus_worker.backends.interface import DeltaNetParams, NormParams, RopeParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.recurrent import Convolution, GatedDeltaNet
from tokenbus_worker.models.config import Json
from tokenbus_worker.models.llama import Layered
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class Qwen35(Layered):
    unread = {"mlp_bias"}
    usual_rope = {"partial_rotary_factor": 0.25}  # for text, the three axes of its mrope have one position

    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...]
    linear_conv_kernel_dim: Annotated[int, Field(ge=2)] = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        period, layers = fields.get("full_attention_interval", 4), range(1, fields.get("num_hidden_layers", 0) + 1)
        types = ["linear_attention" if count % period else "full_attention" for count in layers]
        return {"layer_types": types, **super().respell(fields, rope_flags)}

    @model_validator(mode="after")
    def _whole_linear_groups(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    def norm(self, loader: WeightLoader, name: str, width: int | None = None) -> NormParams:
        return NormParams(1 + super().norm(loader, name, width).weight, self.rms_norm_eps)

    def qkv_parts(self, name: str, queries: Shard, kv: Shard) -> list[WeightSlice]:
        """Each head of q_proj is [query | gate]."""
        size, starts = self.head_dim, queries.times(2).local[:: 2 * self.head_dim]
        own_queries, gates = (
            WeightSlice(
                f"{name}.q_proj", 2 * queries.size, [range(start + skip, start + skip + size) for start in starts]
            )
            for skip in (0, size)
        )
        return [own_queries, *super().qkv_parts(name, queries, kv)[1:], gates]

    def rotation(self, loader: WeightLoader, name: str, index: int) -> RopeParams:
        return self.normed_rotation(loader, self.rope_parameters, name + ".{}_norm")

    def mixer(self, loader: WeightLoader, name: str, index: int) -> Layer:
        if self.layer_types[index] == "full_attention":
            return super().mixer(loader, name, index)
        name, width = f"{name}.linear_attn", self.hidden_size
        counts = self.linear_num_value_heads, self.linear_num_key_heads
        heads, key_heads = map(Shard, counts, loader.parallel_group.shard_heads(*counts))
        keys, values = key_heads.times(self.linear_key_head_dim), heads.times(self.linear_value_head_dim)
        rates, biases = (
            loader.parameter(f"{name}.{each}", heads.size, rows=[heads.local]) for each in ("A_log", "dt_bias")
        )
        into = [WeightSlice.of(f"{name}.in_proj_qkv", keys, keys, values), WeightSlice.of(f"{name}.in_proj_z", values)]
        return GatedDeltaNet(
            loader,
            loader.column_parallel(into, width),
            loader.column_parallel([WeightSlice.of(f"{name}.in_proj_{each}", heads) for each in "ba"], width),
            Convolution(
                loader, WeightSlice.of(f"{name}.conv1d", keys, keys, values), self.linear_conv_kernel_dim, False
            ),
            self.hidden_act,
            DeltaNetParams(len(key_heads.local), rates.exp(), biases),
            self.linear_key_head_dim,
            super().norm(loader, f"{name}.norm", self.linear_value_head_dim),
            loader.row_parallel(f"{name}.out_proj", width, values),
        )
