"""The Phi-3 family: Mistral with `qkv_proj` and `gate_up_proj` already fused in the checkpoint."""

from pydantic import Field, PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.models.config import AttentionShards, default_num_kv_heads
from tokenbus_worker.models.mistral import MistralConfig
from tokenbus_worker.weights.sharding import Shard, WeightSlice

LEGACY_LONGROPE_NAMES = ("su", "yarn")  # Early Phi-3 configs use these names for longrope.


class Phi3Config(MistralConfig):
    ignored_settings = {*MistralConfig.ignored_settings, "layer_types"}
    rope_defaults = {"partial_rotary_factor": 1}

    num_key_value_heads: PositiveInt = Field(default_factory=default_num_kv_heads)
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config.setdefault("original_max_position_embeddings", 4096)
        config = super().normalize_config(config, rope_overrides)
        rope = config["rope_parameters"]
        if rope["rope_type"] in LEGACY_LONGROPE_NAMES and not rope_overrides:
            rope["rope_type"] = "longrope"
        return config

    def qkv_slices(self, prefix: str, layer_idx: int, shards: AttentionShards) -> list[WeightSlice]:
        return [WeightSlice.sharded(f"{prefix}.self_attn.qkv_proj", shards.q, shards.kv, shards.kv)]

    def gate_up_slices(self, prefix: str, shard: Shard) -> list[WeightSlice]:
        return [WeightSlice.sharded(f"{prefix}.mlp.gate_up_proj", shard, shard)]
