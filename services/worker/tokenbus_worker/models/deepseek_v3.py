"""The DeepSeek-V3 family, with R1 and Kimi K2: multi-head latent attention (MLA), and a MoE with grouped routing."""

import math

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tokenbus_worker.backends.interface import AttentionParams, NormParams, RopeParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.latent_attention import LatentAttention, LatentSizes, absorb_kv_b_proj
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.rope import YARN_MSCALE_SLOPE, YarnRope
from tokenbus_worker.models.grouped_moe import GroupedMoeConfig
from tokenbus_worker.weights.sharding import WeightSlice

LOW_RANK_NORM_EPS = 1e-6  # whatever rms_norm_eps is


class DeepseekV3Config(GroupedMoeConfig):
    ignored_settings = {"mlp_bias", "num_key_value_heads"}

    head_dim: PositiveInt = Field(64, validation_alias="qk_rope_head_dim")  # The dims of a head that rope rotates.
    qk_nope_head_dim: PositiveInt = 128
    v_head_dim: PositiveInt = 128
    kv_lora_rank: PositiveInt = 512
    q_lora_rank: PositiveInt | None = 1536
    rope_interleave: bool = True
    num_experts: PositiveInt = Field(256, validation_alias="n_routed_experts")
    moe_intermediate_size: PositiveInt = 2048
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    routed_scaling_factor: PositiveFloat = 2.5
    first_k_dense_replace: NonNegativeInt = 3

    def build_attention(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        name = f"{prefix}.self_attn"
        sizes = LatentSizes(self.kv_lora_rank, self.head_dim, self.qk_nope_head_dim, self.v_head_dim)
        heads, _ = loader.shard_heads(self.num_attention_heads, self.num_attention_heads)

        q_a_proj = None
        q_a_norm = None
        if self.q_lora_rank:
            q_a_slice = WeightSlice.whole(f"{name}.q_a_proj", self.q_lora_rank)
            q_a_proj = loader.column_parallel([q_a_slice], self.hidden_size, bias=self.attention_bias)
            q_a_norm = _low_rank_norm(loader, f"{name}.q_a_layernorm", self.q_lora_rank)
        q_head_dim = sizes.nope_dim + sizes.rope_dim
        q_rows = [rows for head in heads.local for rows in self._rows_with_rope_last(head * q_head_dim, sizes.nope_dim)]
        q_slice = WeightSlice(f"{name}.q_b_proj" if q_a_proj else f"{name}.q_proj", heads.size * q_head_dim, q_rows)
        kv_rows = self._rows_with_rope_last(0, sizes.latent_dim)
        kv_a_slice = WeightSlice(f"{name}.kv_a_proj_with_mqa", sizes.latent_dim + sizes.rope_dim, kv_rows)
        absorb_query, expand_value = absorb_kv_b_proj(loader, f"{name}.kv_b_proj", heads, sizes)
        values = heads.scaled(sizes.value_dim)
        return LatentAttention(
            loader,
            sizes,
            q_a_proj=q_a_proj,
            q_a_norm=q_a_norm,
            q_proj=loader.column_parallel([q_slice], self.q_lora_rank or self.hidden_size),
            kv_a_proj=loader.column_parallel([kv_a_slice], self.hidden_size, bias=self.attention_bias),
            kv_a_norm=_low_rank_norm(loader, f"{name}.kv_a_layernorm", sizes.latent_dim),
            absorb_query=absorb_query,
            expand_value=expand_value,
            o_proj=loader.row_parallel(f"{name}.o_proj", self.hidden_size, values, bias=self.attention_bias),
            rope=RopeParams(loader.cos_sin_cache(self.rope_parameters, sizes.rope_dim)),
            params=AttentionParams(self.attention_scale()),
        )

    def attention_scale(self) -> float:
        scale = float((self.qk_nope_head_dim + self.head_dim) ** -0.5)
        rope = self.rope_parameters
        if not isinstance(rope, YarnRope):
            return scale
        mscale = 1 + YARN_MSCALE_SLOPE * rope.mscale_all_dim * math.log(max(1, rope.scaling_factor))
        return scale * mscale**2

    def _rows_with_rope_last(self, start: int, num_unrotated: int) -> list[range]:
        """A head's rows. The checkpoint pairs adjacent rope dims, and the kernels the first half with the second."""
        rope_start = start + num_unrotated
        end = rope_start + self.head_dim
        if not self.rope_interleave:
            return [range(start, end)]
        return [range(start, rope_start), range(rope_start, end, 2), range(rope_start + 1, end, 2)]


def _low_rank_norm(loader: WeightLoader, name: str, size: int) -> NormParams:
    return NormParams(loader.parameter(f"{name}.weight", size), LOW_RANK_NORM_EPS)
