"""What the families read from config.json, with transformers' defaults and its older spellings.

transformers' own config classes would double a worker's start-up, and so the cost of a crash. The tests hold these
against them.
"""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, model_validator

from tokenbus_worker.rope import Rope


class Config(BaseModel):
    model_config = ConfigDict(frozen=True)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = Field(default_factory=lambda fields: fields["num_attention_heads"])
    head_dim: PositiveInt = Field(default_factory=lambda fields: fields["hidden_size"] // fields["num_attention_heads"])
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    quantization_config: None = None
    dtype: str = Field("bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))  # for random weights

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, raw: dict[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in raw.items() if value is not None}
        outer = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields}
        inner = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        if isinstance(inner, dict):
            original = "original_max_position_embeddings"
            length = fields.get(original) or inner.get(original) or fields.get("max_position_embeddings")
            inner = {"rope_type": inner.get("type", "default"), **outer, **inner, original: length}
        return {**fields, "rope_parameters": inner}

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even")
        return self

    def count_weights(self) -> int:
        """Those of the matrices, which is near enough to refuse a model before loading any of it."""
        layer = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim + 3 * self.intermediate_size
        embeddings = self.vocab_size * (1 if self.tie_word_embeddings else 2)
        return self.hidden_size * (self.num_hidden_layers * layer + embeddings)
