"""The Llama family."""

from tokenbus_worker.backends.interface import Rotation
from tokenbus_worker.layers import Attention, Decoder, Family, GatedMlp, Layer, Norm
from tokenbus_worker.loader import Loader


class Llama(Family):
    mlp_bias: bool = False

    def build(self, loader: Loader) -> Decoder:
        rotation = Rotation(self.rope_parameters.angles(self.head_dim, loader.positions).to(loader.place))
        layers = [
            Layer(
                Norm(loader, f"{name}.input_layernorm", self),
                self.attention(loader, f"{name}.self_attn", rotation),
                Norm(loader, f"{name}.post_attention_layernorm", self),
                GatedMlp(loader, f"{name}.mlp", self, self.mlp_bias),
            )
            for name in (f"model.layers.{index}" for index in range(self.num_hidden_layers))
        ]
        return Decoder(loader, self, layers)

    def attention(self, loader: Loader, name: str, rotation: Rotation) -> Attention:
        return Attention(loader, name, self, rotation)
