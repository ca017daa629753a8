"""The settings of config.json that all built-in families read, with transformers' defaults and legacy names.

Importing transformers' config classes would double a worker's start-up time, and with it the cost of a crash. The
tests compare these classes with those of transformers.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo, model_validator

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import Activation, HeadConfig
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.weights.sharding import Shard

# A null turns these settings off. For any other setting, a null selects the default.
NULLABLE_SETTINGS = {"sliding_window", "q_lora_rank", "block_ffn_dim_multiplier"}
ACTIVATION_ALIASES = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
HiddenAct = Annotated[Activation, BeforeValidator(lambda name: ACTIVATION_ALIASES.get(str(name), name))]


def default_num_kv_heads(config: Json) -> int:
    num_heads: int = config["num_attention_heads"]
    return num_heads


def default_head_dim(config: Json) -> int:
    head_dim: int = config["hidden_size"] // config["num_attention_heads"]
    return head_dim


@dataclass(frozen=True)
class AttentionShards:
    """This rank's part of an attention layer."""

    heads: HeadConfig
    q: Shard  # The output features of q_proj, which are also the input features of o_proj.
    kv: Shard  # The output features of k_proj, and likewise of v_proj.


class DecoderConfig(ModelConfig):
    """The base of the built-in families. `model_validate` takes the rope overrides as its `context`."""

    # The inherited settings that transformers does not read for this family, so that tokenbus must not either.
    ignored_settings: ClassVar[set[str]] = set()

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = Field(default_factory=default_num_kv_heads)
    head_dim: PositiveInt = Field(default_factory=default_head_dim)
    tie_word_embeddings: bool = False

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        """Translate legacy names and fill in derived settings.

        `config` is a shallow copy that this method may change. Its values have not been validated yet.
        """
        return config

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, raw_config: Json, info: ValidationInfo) -> Json:
        config = {}
        for name, value in raw_config.items():
            selects_default = value is None and name not in NULLABLE_SETTINGS
            if name not in cls.ignored_settings and not selects_default:
                config[name] = value
        if "num_key_value_heads" in raw_config and raw_config["num_key_value_heads"] is None:
            # For transformers, this null means a KV head for every query head, and not the family's default.
            config["num_key_value_heads"] = raw_config.get("num_attention_heads")
        try:
            return cls.normalize_config(config, info.context or {})
        except (TypeError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"a setting has the wrong type or value: {error}") from None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads != 0 or self.head_dim % 2 != 0:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even")
        return self

    def shard_attention(self, loader: WeightLoader) -> AttentionShards:
        q_heads, kv_heads = loader.shard_heads(self.num_attention_heads, self.num_key_value_heads)
        return AttentionShards(
            heads=HeadConfig(num_heads=len(q_heads.local), num_kv_heads=len(kv_heads.local), head_dim=self.head_dim),
            q=q_heads.scaled(self.head_dim),
            kv=kv_heads.scaled(self.head_dim),
        )

    def num_weights(self) -> int:
        q_and_o_proj = 2 * self.num_attention_heads * self.head_dim * self.hidden_size
        k_and_v_proj = 2 * self.num_key_value_heads * self.head_dim * self.hidden_size
        mlp = 3 * self.intermediate_size * self.hidden_size
        embed_tokens = self.vocab_size * self.hidden_size
        lm_head = 0 if self.tie_word_embeddings else embed_tokens
        return self.num_hidden_layers * (q_and_o_proj + k_and_v_proj + mlp) + embed_tokens + lm_head

    def tiny_config(self, vocab_size: int) -> Self:
        sizes = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 160, "vocab_size": vocab_size}
        return self.model_copy(update=sizes)


def merge_rope_parameters(config: Json, *, rope: Json, defaults: Json, overrides: Json) -> Json:
    """The input for one `RopeConfig`. Older configs keep some of its parameters at the top level.

    In rising precedence, the sources are the family's `defaults`, the top level of `config`, the config's `rope`
    dictionary, and the flags' `overrides`. The context lengths are an exception: the top level wins over `rope`.
    """
    top_level: Json = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    rope = {name: value for name, value in rope.items() if value is not None}
    max_positions = config.get("max_position_embeddings")
    original_max_positions = (
        config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings") or max_positions
    )
    return {
        "rope_type": rope.get("type", "default"),  # "type" is the legacy name of "rope_type".
        **defaults,
        **top_level,
        **rope,
        "max_position_embeddings": max_positions,
        "original_max_position_embeddings": original_max_positions,
        **overrides,
    }


def periodic_layer_types(config: Json, *, full_attention_interval: int, other_type: str) -> list[str]:
    """The `layer_types` of a model in which every n-th layer has full attention."""
    layer_numbers = range(1, config.get("num_hidden_layers", 0) + 1)
    return ["full_attention" if number % full_attention_interval == 0 else other_type for number in layer_numbers]
