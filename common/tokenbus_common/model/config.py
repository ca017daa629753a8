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
ALREADY_STRETCHED = ("gemma3_text",)  # and in these families it is so with `linear` too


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
    named = config.get(ORIGINAL) or own.get(ORIGINAL)  # Phi-3 has it beside the rope's parameters
    original, own_factor = named or positions, own.get("factor") or 1
    if not isinstance(original, int | float) or not isinstance(own_factor, int | float):
        raise FatalError(f"the config.json of {name} is broken: its rope's factor and {ORIGINAL} must be numbers")
    if not named and kind == "linear" and config.get("model_type") in ALREADY_STRETCHED:
        original = positions // own_factor
    factor = settings.rope_factor or own_factor
    stretched = int(original * factor)
    if settings.rope_factor is None:
        return Context(positions, max(positions, stretched) if kind in STRETCHING else positions)
    if "n_positions" in config and not own:
        raise FatalError(f"--rope-factor cannot be used with {name}, which has no rope to stretch")
    if "long_factor" in own and not settings.rope_scaling:
        raise FatalError(f"--rope-factor cannot stretch the longrope of {name}, whose config.json lists its factors")
    if stretched < positions:
        raise FatalError(
            f"--rope-factor {factor:g} would cut the context of {name} from {positions} to {stretched} tokens: it "
            f"counts from the original {original:.0f}, so give at least {positions / original:g}. "
            "--max-total-tokens sets a shorter context"
        )
    kind = settings.rope_scaling or ("linear" if kind == "default" else kind)
    rope: Rope = {"rope_type": kind, "factor": factor, ORIGINAL: int(original)}
    if kind == "dynamic" and original != positions:  # it begins to stretch at this length
        rope["max_position_embeddings"] = int(original)
    return Context(stretched, stretched, rope)


def _own_rope(config: Json) -> Json:
    """Where the kinds of layer differ, that of the layers that see the whole context."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else None
    return rope if isinstance(rope, dict) else {}
