"""Matching the tensor names of a checkpoint or an adapter, multimodal ones included, to those of the text model."""

VISION_MODULES = ("visual", "vision_tower", "vision_model", "multi_modal_projector", "connector", "embed_vision")
PREFIX_REPLACEMENTS = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "transformer.": "",  # GPT-2 is published without this prefix, but transformers saves it with the prefix.
    # An encoder has such a prefix only under a classifier.
    "bert.": "",
    "roberta.": "",
    # A decoder that is saved without its LM head, as an embedding model is, lacks the prefix.
    **{name: f"model.{name}" for name in ("embed_tokens.", "layers.", "norm.", "embedding_norm.")},
    **{f"model.{name}.": f"{name}." for name in VISION_MODULES},
    "vision_tower.vision_model.": "vision_tower.",  # Gemma 3 is published with this further level.
}
SKIPPED_MODULES = {*VISION_MODULES, "audio_tower", "embed_audio", "mtp"}


def canonical_name(name: str) -> str:
    """The one name for a tensor that checkpoints store under different prefixes."""
    for prefix, replacement in PREFIX_REPLACEMENTS.items():
        if name.startswith(prefix):
            name = replacement + name.removeprefix(prefix)
    return name


def is_skipped_tensor(name: str) -> bool:
    """Whether the tensor belongs to a module that text never passes through, such as a vision tower."""
    outer_modules = name.split(".")[:2]
    return not SKIPPED_MODULES.isdisjoint(outer_modules)


def is_text_tensor(name: str) -> bool:
    return not is_skipped_tensor(name)


def is_vision_tensor(name: str) -> bool:
    return canonical_name(name).partition(".")[0] in VISION_MODULES
