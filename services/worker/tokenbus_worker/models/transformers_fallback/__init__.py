"""The fallback for decoders without a built-in family: transformers' modelling code on our kernels and KV cache.

Start-up finds the model's class (`model_class`), instantiates it without weights (`skeleton`), loads the weights into
its modules (`module_patcher`), traces its attention calls (`attention`) and verifies the result (`eager_check`).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_common.json_types import Json
from tokenbus_common.model.files import ModelFiles
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.models.llama import LlamaConfig
from tokenbus_worker.models.transformers_fallback.eager_check import check_against_eager
from tokenbus_worker.models.transformers_fallback.model import TransformersModel
from tokenbus_worker.models.transformers_fallback.model_class import load_hf_config, resolve_model_class
from tokenbus_worker.models.transformers_fallback.rope import apply_rope_overrides, has_length_dependent_rope
from tokenbus_worker.models.transformers_fallback.skeleton import build_skeleton


class TransformersConfig(ModelConfig):
    model_type: str
    model_class: Any  # A subclass of transformers' PreTrainedModel.
    hf_config: Any  # An instance of transformers' PreTrainedConfig.

    @property
    def rope_depends_on_length(self) -> bool:
        return has_length_dependent_rope(self.hf_config)

    def build(self, loader: WeightLoader) -> TransformersModel:
        with _refuse_on_error(self.model_type):
            if loader.parallel_group.world_size > 1:
                raise FatalError("--tensor-parallel is only for the families that tokenbus has its own code for")
            skeleton = build_skeleton(self.model_class, self.hf_config, loader.backend.dtype)
            model = TransformersModel(skeleton, loader)
            check_against_eager(model, loader)
        return model

    def num_weights(self) -> int:
        with _refuse_on_error(self.model_type):
            skeleton = build_skeleton(self.model_class, self.hf_config)
            return sum(parameter.numel() for parameter in skeleton.parameters())

    def tiny_config(self, vocab_size: int) -> LlamaConfig:
        """A tiny Llama with this model's heads."""
        with _refuse_on_error(self.model_type):
            num_heads = self.hf_config.num_attention_heads
            head_dim = (
                getattr(self.hf_config, "qk_head_dim", None)
                or getattr(self.hf_config, "head_dim", None)
                or self.hf_config.hidden_size // num_heads
            )
            heads = {
                "num_attention_heads": num_heads,
                "num_key_value_heads": getattr(self.hf_config, "num_key_value_heads", None),
                "head_dim": head_dim + head_dim % 2,  # The kernels need an even head_dim.
            }
            # Validation requires these sizes, and `tiny_config` then replaces them.
            placeholders = {"vocab_size": 1, "hidden_size": 1, "intermediate_size": 1, "num_hidden_layers": 1}
            return LlamaConfig.model_validate(heads | placeholders).tiny_config(vocab_size)


def read_transformers_config(files: ModelFiles, rope_overrides: Json, use_remote_code: bool) -> TransformersConfig:
    """Python code from the model's repository runs only if `use_remote_code` is true."""
    raw_config = files.config()
    model_type = str(raw_config.get("model_type"))
    with _refuse_on_error(model_type):
        if use_remote_code:
            files.fetch_code("AutoModelForCausalLM")
        hf_config = load_hf_config(files, use_remote_code)
        model_class = resolve_model_class(files, hf_config, use_remote_code)
        apply_rope_overrides(hf_config, rope_overrides)
        # Building a skeleton here refuses most unsupported models before their weights are downloaded.
        build_skeleton(model_class, hf_config)
        vocab_size = hf_config.vocab_size
    settings = {name: value for name, value in raw_config.items() if value is not None}
    settings.update(model_type=model_type, model_class=model_class, hf_config=hf_config, vocab_size=vocab_size)
    return TransformersConfig.model_validate(settings)


@contextmanager
def _refuse_on_error(model_type: str) -> Iterator[None]:
    """Turn any exception into a one-line FatalError that names the model type."""
    try:
        yield
    except Exception as error:  # Modelling code may raise anything.
        cause = str(error) if isinstance(error, FatalError) else f"its code raised {type(error).__name__}: {error}"
        one_line_cause = " ".join(cause.split())
        raise FatalError(f"the model_type {model_type} cannot be served: {one_line_cause}") from error
