"""The Phi-3 family: Mistral with its projections stored side by side."""

from pydantic import Field, PositiveInt

from tokenbus_worker.models.config import Json
from tokenbus_worker.models.mistral import Mistral
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class Phi3(Mistral):
    unread = {*Mistral.unread, "layer_types"}
    usual_rope = {"partial_rotary_factor": 1}

    num_key_value_heads: PositiveInt = Field(default_factory=lambda fields: fields["num_attention_heads"])
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        fields = super().respell({"original_max_position_embeddings": 4096, **fields}, rope_flags)
        if fields["rope_parameters"]["rope_type"] in ("su", "yarn") and not rope_flags:  # its earlier names here
            fields["rope_parameters"]["rope_type"] = "longrope"
        return fields

    def qkv_parts(self, name: str, queries: Shard, kv: Shard) -> list[WeightSlice]:
        return [WeightSlice.of(f"{name}.qkv_proj", queries, kv, kv)]

    def mlp_parts(self, name: str, inner: Shard) -> tuple[list[WeightSlice], str]:
        return [WeightSlice.of(f"{name}.mlp.gate_up_proj", inner, inner)], f"{name}.mlp.down_proj"
