"""What config.json says of the text model and its context length, read without transformers."""

from dataclasses import dataclass, field

from tokenbus_common.errors import FatalError
from tokenbus_common.json_types import Json
from tokenbus_common.settings import ModelSettings

RopeOverrides = dict[str, str | int | float]

ORIGINAL_LENGTH = "original_max_position_embeddings"
# A multimodal config may hold these settings on behalf of its text model. Each entry lists one setting's spellings.
INHERITED_SETTINGS = [("quantization_config",), ("eos_token_id",), ("dtype", "torch_dtype"), ("tie_word_embeddings",)]
# By model type: the settings that published configs leave to transformers' defaults.
DEFAULTS: dict[str, Json] = {"gemma3_text": {"vocab_size": 262208, "max_position_embeddings": 131072}}
# With these rope types the context may go past max_position_embeddings. With the others, that is the scaled length.
EXTENDING_ROPE_TYPES = ("linear", "dynamic", "yarn")
# In these model types, max_position_embeddings is the scaled length with `linear` too.
PRESCALED_MODEL_TYPES = ("gemma3_text",)


@dataclass(frozen=True)
class ContextLength:
    default: int
    maximum: int  # the most that --max-total-tokens may be
    rope_overrides: RopeOverrides = field(default_factory=dict)


@dataclass(frozen=True)
class _RopeScaling:
    """The scaling that config.json itself asks for."""

    rope_type: str
    factor: float
    original_length: float  # the context before the scaling


def text_config(config: Json) -> Json:
    """The config of the text model: that of a multimodal model's language part, or else the config itself."""
    inner = config.get("text_config")
    if isinstance(inner, dict):
        model_type = f"{config.get('model_type')}_text"
        config = {"model_type": model_type, **inner, **_inherited_settings(config, inner)}
    defaults = DEFAULTS.get(str(config.get("model_type")), {})
    return {**defaults, **config}


def _inherited_settings(outer: Json, inner: Json) -> Json:
    inherited: Json = {}
    for spellings in INHERITED_SETTINGS:
        if all(inner.get(name) is None for name in spellings):
            inherited |= {name: outer[name] for name in spellings if outer.get(name) is not None}
    return inherited


def read_context_length(name: str, config: Json, settings: ModelSettings) -> ContextLength:
    """The context of the model with that text config, as --rope-scaling and --rope-factor leave it."""
    max_positions = config.get("max_position_embeddings", config.get("n_positions"))
    if not isinstance(max_positions, int):
        raise FatalError(f"{name} cannot be served: its config.json has no max_position_embeddings")
    scaling = _read_rope_scaling(name, config, max_positions)
    if settings.rope_factor is not None:
        return _extend_context(name, config, max_positions, scaling, settings.rope_factor, settings.rope_scaling)
    if scaling.rope_type in EXTENDING_ROPE_TYPES:
        scaled_length = int(scaling.original_length * scaling.factor)
        return ContextLength(default=max_positions, maximum=max(max_positions, scaled_length))
    return ContextLength(default=max_positions, maximum=max_positions)


def _read_rope_scaling(name: str, config: Json, max_positions: int) -> _RopeScaling:
    rope = _rope_parameters(config)
    rope_type = str(rope.get("rope_type") or rope.get("type") or "default")
    factor = rope.get("factor") or 1
    stated_length = config.get(ORIGINAL_LENGTH) or rope.get(ORIGINAL_LENGTH)  # Phi-3 has it at the top level
    original_length = stated_length or max_positions
    if not isinstance(original_length, int | float) or not isinstance(factor, int | float):
        raise FatalError(
            f"the config.json of {name} is broken: its rope's factor and {ORIGINAL_LENGTH} must be numbers"
        )
    is_prescaled = rope_type == "linear" and config.get("model_type") in PRESCALED_MODEL_TYPES
    if is_prescaled and not stated_length:
        original_length = max_positions // factor
    return _RopeScaling(rope_type, factor, original_length)


def _extend_context(
    name: str, config: Json, max_positions: int, scaling: _RopeScaling, factor: float, rope_type: str | None
) -> ContextLength:
    """The flags' factor replaces the config's, so it counts from the original length."""
    rope = _rope_parameters(config)
    if "n_positions" in config and not rope:
        raise FatalError(f"--rope-factor cannot be used with {name}, which has no rope to stretch")
    if "long_factor" in rope and not rope_type:
        raise FatalError(f"--rope-factor cannot stretch the longrope of {name}, whose config.json lists its factors")
    original_length = scaling.original_length
    scaled_length = int(original_length * factor)
    if scaled_length < max_positions:
        raise FatalError(
            f"--rope-factor {factor:g} would cut the context of {name} from {max_positions} to {scaled_length} tokens: "
            f"it counts from the original {original_length:.0f}, so give at least {max_positions / original_length:g}. "
            "--max-total-tokens sets a shorter context"
        )
    if rope_type is None:
        rope_type = "linear" if scaling.rope_type == "default" else scaling.rope_type
    overrides: RopeOverrides = {"rope_type": rope_type, "factor": factor, ORIGINAL_LENGTH: int(original_length)}
    if rope_type == "dynamic" and original_length != max_positions:
        overrides["max_position_embeddings"] = int(original_length)  # dynamic scaling begins at this length
    return ContextLength(default=scaled_length, maximum=scaled_length, rope_overrides=overrides)


def _rope_parameters(config: Json) -> Json:
    """Where the layer types differ in their rope, the parameters of the full-attention layers."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict):
        rope = rope.get("full_attention", rope)
    return rope if isinstance(rope, dict) else {}
