"""The Mixtral family: Mistral with a mixture of experts."""

from pydantic import PositiveInt

from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.config import Json
from tokenbus_worker.models.mistral import Mistral
from tokenbus_worker.models.moe import Mixture


class Mixtral(Mixture, Mistral):
    unread = {*Mistral.unread, "layer_types", "norm_topk_prob"}
    usual_rope = {"rope_theta": 1e6}

    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    num_experts_per_tok: PositiveInt = 2
    norm_topk_prob: bool = True

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        inner = {"moe_intermediate_size": fields.get("intermediate_size")}
        return {"num_local_experts": 8, **super().respell(fields, rope_flags), **inner}

    def mlp(self, loader: WeightLoader, name: str, index: int) -> Layer:
        return self.experts(loader, f"{name}.block_sparse_moe", "w1", "w3", "w2")
