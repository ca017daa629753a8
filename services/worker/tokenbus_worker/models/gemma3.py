"""Gemma 3's text model: norms before and after attention and the MLP, and sliding-window layers with a local rope."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import NormParams
from tokenbus_worker.layers.decoder import EmbeddingConfig, ResidualBlock
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.rope import RopeConfig
from tokenbus_worker.models.config import HiddenAct, merge_rope_parameters, periodic_layer_types
from tokenbus_worker.models.llama import LayerTypesConfig


class GemmaConfig(LayerTypesConfig):
    """What Gemma 4 keeps of Gemma 3."""

    ignored_settings = {"mlp_bias"}
    rope_defaults = {"rope_theta": 1e6}
    qk_norm_names = ("self_attn.q_norm", "self_attn.k_norm")

    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    tie_word_embeddings: bool = True
    hidden_act: HiddenAct = Field("gelu_tanh", validation_alias="hidden_activation")
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]
    local_rope: RopeConfig  # The sliding-window layers use this rope, and the others use `rope_parameters`.
    query_pre_attn_scalar: PositiveFloat = 256
    final_logit_softcapping: PositiveFloat | None = None

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        # Newer configs have a rope for every layer type. Older ones have rope_scaling and rope_local_base_freq.
        ropes = config.get("rope_parameters", {})
        global_rope = {**(ropes.get("full_attention") or {}), **config.get("rope_scaling", {})}
        local_rope = {"rope_theta": config.get("rope_local_base_freq", 1e4), **(ropes.get("sliding_attention") or {})}
        config["rope_parameters"] = merge_rope_parameters(
            config, rope=global_rope, defaults=cls.rope_defaults, overrides=rope_overrides
        )
        config["local_rope"] = merge_rope_parameters(config, rope=local_rope, defaults={}, overrides={})

        interval = config.get("sliding_window_pattern", 6)
        layer_types = periodic_layer_types(config, full_attention_interval=interval, other_type="sliding_attention")
        config.setdefault("layer_types", layer_types)
        return config

    def embedding_config(self) -> EmbeddingConfig:
        config = super().embedding_config()
        return replace(config, embed_scale=self.hidden_size**0.5, logit_softcap=self.final_logit_softcapping)

    def build_layer(self, loader: WeightLoader, prefix: str, layer_idx: int) -> list[ResidualBlock]:
        input_layernorm = self.build_norm(loader, f"{prefix}.input_layernorm")
        post_attention_layernorm = self.build_norm(loader, f"{prefix}.post_attention_layernorm")
        pre_feedforward_layernorm = self.build_norm(loader, f"{prefix}.pre_feedforward_layernorm")
        post_feedforward_layernorm = self.build_norm(loader, f"{prefix}.post_feedforward_layernorm")
        self_attn = self.build_attention(loader, prefix, layer_idx)
        mlp = self.build_mlp(loader, prefix, layer_idx)
        return [
            ResidualBlock(pre_norm=input_layernorm, layer=self_attn, post_norm=post_attention_layernorm),
            ResidualBlock(pre_norm=pre_feedforward_layernorm, layer=mlp, post_norm=post_feedforward_layernorm),
        ]

    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def layer_rope(self, layer_idx: int) -> RopeConfig:
        return self.local_rope if self.layer_types[layer_idx] == "sliding_attention" else self.rope_parameters


class Gemma3Config(GemmaConfig):
    vocab_size: PositiveInt = 262208
    sliding_window: PositiveInt | None = 4096
    use_bidirectional_attention: Literal[False] = False

    def build_norm(self, loader: WeightLoader, name: str, size: int | None = None) -> NormParams:
        """The checkpoint stores a norm's weight minus 1."""
        stored = super().build_norm(loader, name, size)
        return NormParams(1 + stored.weight, self.rms_norm_eps)
