"""What config.json says of the text model and its context, read without transformers."""

from dataclasses import dataclass, field
from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_common.settings import ModelSettings

Json = dict[str, Any]
Rope = dict[str, str | int | float]

ORIGINAL = "original_max_position_embeddings"
# What a wrapper may say on its text model's behalf, each with its spellings.
INHERITED = [("quantization_config",), ("eos_token_id",), ("dtype", "torch_dtype"), ("tie_word_embeddings",)]
# Published configs leave these to transformers' defaults.
DEFAULTS: dict[str, Json] = {"gemma3_text": {"vocab_size": 262208, "max_position_embeddings": 131072}}
STRETCHING = ("linear", "dynamic", "yarn")  # with the other kinds, max_position_embeddings is the stretched length


@dataclass(frozen=True)
class Context:
    usual: int
    longest: int
    rope: Rope = field(default_factory=dict)  # what the flags override


def text_config(config: Json) -> Json:
    if isinstance(inner := config.get("text_config"), dict):
        lacking = [name for names in INHERITED if all(inner.get(each) is None for each in names) for name in names]
        inherited = {name: config[name] for name in lacking if config.get(name) is not None}
        config = {"model_type": f"{config.get('model_type')}_text", **inner, **inherited}
    return {**DEFAULTS.get(str(config.get("model_type")), {}), **config}


def read_context(name: str, config: Json, settings: ModelSettings) -> Context:
    positions = config.get("max_position_embeddings", config.get("n_positions"))
    if not isinstance(positions, int):
        raise FatalError(f"{name} cannot be served: its config.json has no max_position_embeddings")
    own = _own_rope(config)
    kind = str(own.get("rope_type") or own.get("type") or "default")
    original = config.get(ORIGINAL) or own.get(ORIGINAL) or positions  # Phi-3 has it beside the rope's parameters
    factor = settings.rope_factor or own.get("factor") or 1
    if not isinstance(original, int | float) or not isinstance(factor, int | float):
        raise FatalError(f"the config.json of {name} is broken: its rope's factor and {ORIGINAL} must be numbers")
    stretched = int(original * factor)
    if settings.rope_factor is None:
        return Context(positions, max(positions, stretched) if kind in STRETCHING else positions)
    if "n_positions" in config and not own:
        raise FatalError(f"--rope-factor cannot be used with {name}, which has no rope to stretch")
    kind = settings.rope_scaling or ("linear" if kind == "default" else kind)
    return Context(stretched, stretched, {"rope_type": kind, "factor": factor, ORIGINAL: int(original)})


def _own_rope(config: Json) -> Json:
    """Where the kinds of layer differ, that of the layers that see the whole context."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else None
    return rope if isinstance(rope, dict) else {}
