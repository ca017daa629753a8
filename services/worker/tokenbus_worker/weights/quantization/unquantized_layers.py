"""Which layers a `quantization_config` leaves unquantized, for random weights. Stored tensors tell by themselves."""

import re
from typing import Any

from tokenbus_common.model.tensor_names import canonical_name
from tokenbus_worker.weights.quantization.formats.gptq import EXCLUSION_PREFIX

LIST_SETTINGS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
REGEX_PREFIX = "re:"
# Published checkpoints leave embeddings, LM heads and routers alone, whether or not their configs say so.
ALWAYS_UNQUANTIZED = ("embed_*", "*_embeddings", "wte", "wpe", "lm_head", "gate", "router", "shared_expert_gate")


def unquantized_layer_pattern(quantization_config: dict[str, Any]) -> re.Pattern[str]:
    """A pattern that `search` finds in the names of those layers."""
    entries = list(ALWAYS_UNQUANTIZED)
    for setting in LIST_SETTINGS:
        entries += quantization_config.get(setting) or []
    for rule in quantization_config.get("dynamic") or {}:
        if rule.startswith(EXCLUSION_PREFIX):
            entries.append(REGEX_PREFIX + rule.removeprefix(EXCLUSION_PREFIX))
    return re.compile("|".join(map(_to_regex, entries)))


def _to_regex(entry: str) -> str:
    """An entry is a regular expression for a name's start, or whole parts of a name with `*` for any text."""
    if entry.startswith(REGEX_PREFIX):
        return f"^(?:{entry.removeprefix(REGEX_PREFIX)})"
    parts = re.escape(canonical_name(entry)).replace(r"\*", ".*")
    return rf"(?:^|\.){parts}(?:\.|$)"
