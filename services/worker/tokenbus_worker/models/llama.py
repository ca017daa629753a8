"""The Llama family."""

from collections.abc import Callable
from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Rotation
from tokenbus_worker.layers import Attention, Decoder, GatedMlp, Layer, Norm, Shape
from tokenbus_worker.loader import Loader
from tokenbus_worker.rope import rope_angles


def build(config: Any, loader: Loader, refine: Callable[[Rotation, str], Rotation] = lambda plain, _: plain) -> Decoder:
    """`refine` gives the rotation of the attention with that name, for relatives that differ there."""
    if config.hidden_act not in ("silu", "swish"):
        raise FatalError(f"config.json has the hidden_act {config.hidden_act}; only silu is supported")
    shape = Shape(
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        vocabulary=config.vocab_size,
        epsilon=config.rms_norm_eps,
    )
    rotation = Rotation(rope_angles(config.rope_parameters, shape.head_size, loader.positions).to(loader.place))

    def layer(name: str) -> Layer:
        attention = f"{name}.self_attn"
        return Layer(
            Norm(loader, f"{name}.input_layernorm", shape),
            Attention(loader, attention, shape, refine(rotation, attention), config.attention_bias),
            Norm(loader, f"{name}.post_attention_layernorm", shape),
            GatedMlp(loader, f"{name}.mlp", shape, getattr(config, "mlp_bias", False)),
        )

    layers = [layer(f"model.layers.{index}") for index in range(config.num_hidden_layers)]
    return Decoder(loader, shape, layers, config.tie_word_embeddings)
