"""What the families read from config.json, with transformers' defaults and its older spellings.

transformers' own config classes would double a worker's start-up, and so the cost of a crash. The tests hold these
against them.
"""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo, model_validator

from tokenbus_worker.backends.interface import Activation, HeadConfig
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.weights.sharding import Shard

Json = dict[str, Any]
NULL_MEANS_NONE = {"sliding_window", "block_ffn_dim_multiplier"}  # elsewhere it means the default
ACTIVATION_NAMES = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
NamedActivation = Annotated[Activation, BeforeValidator(lambda name: ACTIVATION_NAMES.get(str(name), name))]


class DecoderConfig(ModelConfig):
    """Validation takes the rope parameters that flags have set as its context."""

    unread: ClassVar[set[str]] = set()  # inherited settings that transformers does not read for this family

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = Field(default_factory=lambda fields: fields["num_attention_heads"])
    head_dim: PositiveInt = Field(default_factory=lambda fields: fields["hidden_size"] // fields["num_attention_heads"])
    tie_word_embeddings: bool = False

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        """Fill in what follows from other settings, or has older names."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _respelled(cls, raw: Json, info: ValidationInfo) -> Json:
        fields = {
            name: raw[name] for name in raw.keys() - cls.unread if raw[name] is not None or name in NULL_MEANS_NONE
        }
        if raw.get("num_key_value_heads", 1) is None:
            fields["num_key_value_heads"] = raw.get("num_attention_heads")
        try:
            return cls.respell(fields, info.context or {})
        except (TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"a setting has the wrong type or value: {error}") from None

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even")
        return self

    def share_heads(self, loader: WeightLoader) -> tuple[HeadConfig, Shard, Shard]:
        """This rank's heads, and its outputs of the queries' projection and of the keys' or the values'."""
        counts = self.num_attention_heads, self.num_key_value_heads
        queries, kv = map(Shard, counts, loader.parallel_group.shard_heads(*counts))
        return (
            HeadConfig(len(queries.local), len(kv.local), self.head_dim),
            queries.times(self.head_dim),
            kv.times(self.head_dim),
        )

    def num_weights(self) -> int:
        layer = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim + 3 * self.intermediate_size
        embeddings = self.vocab_size * (1 if self.tie_word_embeddings else 2)
        return self.hidden_size * (self.num_hidden_layers * layer + embeddings)

    def tiny_config(self, vocabulary: int) -> Self:
        sizes = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 160, "vocab_size": vocabulary}
        return self.model_copy(update=sizes)


def gather_rope(fields: Json, given: Json, defaults: Json, flags: Json) -> Json:
    """One rope's parameters, which older configs spread over the top level."""
    outer: Json = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields}
    inner = {name: value for name, value in given.items() if value is not None}
    original, context = "original_max_position_embeddings", fields.get("max_position_embeddings")
    lengths = {"max_position_embeddings": context, original: fields.get(original) or inner.get(original) or context}
    return {"rope_type": inner.get("type", "default"), **defaults, **outer, **inner, **lengths, **flags}
