"""What a model's small files say of how it sees, read without transformers."""

from dataclasses import dataclass
from typing import Literal

from tokenbus_common.json_types import Json

VisionFamily = Literal["smolvlm", "gemma3", "gemma4", "qwen3_vl"]

PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"  # Newer models keep the image processor's settings in this one too.
PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
# By the `model_type` of config.json: the family, and its image processor in transformers.
MODEL_TYPES: dict[str, tuple[VisionFamily, str]] = {
    "idefics3": ("smolvlm", "Idefics3ImageProcessorPil"),
    "smolvlm": ("smolvlm", "SmolVLMImageProcessorPil"),
    "gemma3": ("gemma3", "Gemma3ImageProcessorPil"),
    "gemma4": ("gemma4", "Gemma4ImageProcessorPil"),
    "qwen3_vl": ("qwen3_vl", "Qwen2VLImageProcessorPil"),
    "qwen3_5": ("qwen3_vl", "Qwen2VLImageProcessorPil"),
    "qwen3_5_moe": ("qwen3_vl", "Qwen2VLImageProcessorPil"),
}
# As in transformers, for a config.json that leaves them out.
DEFAULT_TOKEN_IDS = {
    "idefics3": {"image": 128257},
    "smolvlm": {"image": 128257},
    "gemma3": {"image": 262144, "boi": 255999, "eoi": 256000},
    "gemma4": {"image": 258880, "boi": 255999, "eoi": 258882},
    "qwen3_vl": {"image": 151655, "vision_start": 151652, "vision_end": 151653},
    "qwen3_5": {"image": 248056, "vision_start": 248053, "vision_end": 248054},
    "qwen3_5_moe": {"image": 248056, "vision_start": 248053, "vision_end": 248054},
}
GEMMA3_IMAGE_TOKENS = 256
GEMMA4_MAX_IMAGE_TOKENS = 280


@dataclass(frozen=True)
class VisionConfig:
    family: VisionFamily
    processor_class: str
    config: Json  # all of config.json
    processor_settings: Json

    @classmethod
    def read(cls, config: Json, preprocessor_config: Json, processor_config: Json) -> "VisionConfig | None":
        """None for a model that does not see, or whose vision encoder is not served."""
        settings = processor_config.get("image_processor") or preprocessor_config
        entry = MODEL_TYPES.get(str(config.get("model_type")))
        if entry is None or not config.get("vision_config") or not settings:
            return None
        return cls(*entry, config, settings)

    @property
    def image_token_id(self) -> int:
        return self.token_id("image")

    @property
    def gemma3_image_tokens(self) -> int:
        return int(self.config.get("mm_tokens_per_image", GEMMA3_IMAGE_TOKENS))

    @property
    def two_way_image_tokens(self) -> int:
        """The most tokens of an image, if they attend to each other both ways. Otherwise 0."""
        if self.family == "gemma3":
            return self.gemma3_image_tokens
        if self.config.get("text_config", {}).get("use_bidirectional_attention") == "vision":
            return int(self.processor_settings.get("max_soft_tokens", GEMMA4_MAX_IMAGE_TOKENS))
        return 0

    def token_id(self, name: str) -> int:
        token_id = self.config.get(f"{name}_token_id", self.config.get(f"{name}_token_index"))
        return token_id if isinstance(token_id, int) else DEFAULT_TOKEN_IDS[self.config["model_type"]][name]
