"""The sampling defaults that a model's authors recommend in its generation_config.json."""

from typing import Any

from pydantic import ValidationError

from tokenbus_common.errors import explain
from tokenbus_common.logs import log
from tokenbus_common.protocol.request import SamplingParams

SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def read_sampling_defaults(generation_config: dict[str, Any]) -> dict[str, int | float]:
    """By field of SamplingParams. A value that a request could not have is left out, with a warning."""
    defaults: dict[str, int | float] = {}
    for name in SAMPLING_FIELDS:
        if generation_config.get(name) is None:
            continue
        try:
            defaults[name] = getattr(SamplingParams.model_validate({name: generation_config[name]}), name)
        except ValidationError as error:
            log.warning(f"a default in generation_config.json is not used: {explain(error)}")
    if generation_config.get("do_sample") is False:  # transformers then decodes greedily, whatever the temperature.
        defaults["temperature"] = 0.0
    return defaults
