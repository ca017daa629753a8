"""The family of all decoders that have no file here: transformers' modelling code, over our weights and KV cache."""

from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.config import Json
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.models.llama import Llama
from tokenbus_worker.models.transformers_fallback.code import find_code, make_skeleton, refusing
from tokenbus_worker.models.transformers_fallback.model import TransformersModel
from tokenbus_worker.models.transformers_fallback.probe import check_against_eager
from tokenbus_worker.models.transformers_fallback.rope import apply_rope_flags


class TransformersConfig(ModelConfig):
    model_type: str
    model_class: Any
    config: Any  # transformers' own

    def build(self, loader: WeightLoader) -> TransformersModel:
        with refusing(self.model_type):
            if loader.parallel_group.world_size > 1:
                raise FatalError("--tensor-parallel is only for the families that tokenbus has its own code for")
            model = TransformersModel(make_skeleton(self.model_class, self.config, loader.backend.dtype), loader)
            check_against_eager(model, loader)
        return model

    def num_weights(self) -> int:
        with refusing(self.model_type):
            return sum(each.numel() for each in make_skeleton(self.model_class, self.config).parameters())

    def tiny_config(self, vocabulary: int) -> Llama:
        with refusing(self.model_type):
            config, heads = self.config, self.config.num_attention_heads
            size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
            size = size or config.hidden_size // heads
            fields = {
                "num_attention_heads": heads,
                "num_key_value_heads": getattr(config, "num_key_value_heads", None),
                "head_dim": size + size % 2,
            }
            sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"), 1)
            return Llama.model_validate(fields | sizes).tiny_config(vocabulary)


def borrow(files: ModelFiles, rope_flags: Json, own_code: bool) -> TransformersConfig:
    """Only with `own_code` is any of the repository's Python run."""
    raw = files.config()
    kind = str(raw.get("model_type"))
    with refusing(kind):
        model_class, config = find_code(files, own_code)
        apply_rope_flags(config, rope_flags)
        make_skeleton(model_class, config)  # most refusals come before any weights are downloaded
        found = {"model_type": kind, "model_class": model_class, "config": config, "vocab_size": config.vocab_size}
    return TransformersConfig.model_validate({name: value for name, value in raw.items() if value is not None} | found)
