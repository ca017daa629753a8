"""Gemma 3's text model: norms on both sides of each branch, and local layers with a rope of their own."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from tokenbus_worker.backends.interface import AttentionParams, NormParams, RopeParams
from tokenbus_worker.layers.decoder import EmbeddingConfig, ResidualBlock
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.rope import Rope
from tokenbus_worker.models.config import Json, NamedActivation, gather_rope
from tokenbus_worker.models.llama import Layered


class Gemma3(Layered):
    unread = {"mlp_bias"}

    vocab_size: PositiveInt = 262208
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    tie_word_embeddings: bool = True
    hidden_act: NamedActivation = Field("gelu_tanh", validation_alias="hidden_activation")
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]
    local_rope: Rope
    sliding_window: PositiveInt | None = 4096
    query_pre_attn_scalar: PositiveFloat = 256
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] = False

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        ropes, period = fields.get("rope_parameters", {}), fields.get("sliding_window_pattern", 6)
        full = {**(ropes.get("full_attention") or {}), **fields.get("rope_scaling", {})}
        local = {"rope_theta": fields.get("rope_local_base_freq", 1e4), **(ropes.get("sliding_attention") or {})}
        layers = range(1, fields.get("num_hidden_layers", 0) + 1)
        return {
            "layer_types": ["sliding_attention" if count % period else "full_attention" for count in layers],
            **fields,
            "rope_parameters": gather_rope(fields, full, {"rope_theta": 1e6}, rope_flags),
            "local_rope": gather_rope(fields, local, {}, {}),
        }

    def ends(self) -> EmbeddingConfig:
        return replace(super().ends(), scale=self.hidden_size**0.5, softcap=self.final_logit_softcapping)

    def layer(self, loader: WeightLoader, name: str, index: int) -> list[ResidualBlock]:
        places = "input", "post_attention", "pre_feedforward", "post_feedforward"
        norms = [self.norm(loader, f"{name}.{place}_layernorm") for place in places]
        return [
            ResidualBlock(norms[0], self.mixer(loader, name, index), norms[1]),
            ResidualBlock(norms[2], self.mlp(loader, name, index), norms[3]),
        ]

    def norm(self, loader: WeightLoader, name: str, width: int | None = None) -> NormParams:
        return NormParams(1 + super().norm(loader, name, width).weight, self.rms_norm_eps)

    def rotation(self, loader: WeightLoader, name: str, index: int) -> RopeParams:
        rope = self.local_rope if self.layer_types[index] == "sliding_attention" else self.rope_parameters
        return self.normed_rotation(loader, rope, name + ".{}_norm")

    def focus(self, index: int) -> AttentionParams:
        window = self.sliding_window if self.layer_types[index] == "sliding_attention" else None
        return AttentionParams(self.query_pre_attn_scalar**-0.5, window)
