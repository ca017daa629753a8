"""The text that stands for an image in each family's prompts, as its processor in transformers writes it.

It follows from the image's size alone, so the tokenizer scales no pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers

from tokenbus_common.images.config import VisionConfig
from tokenbus_common.images.processor import load_image_processor

SMOLVLM_SEPARATOR = "<fake_token_around_image>"
SMOLVLM_WHOLE_IMAGE = "<global-img>"


@dataclass(frozen=True)
class ImageLayout:
    text: str  # in which one placeholder stands for a run of them
    run_len: int
    grid: tuple[int, int] = (0, 0)  # rows and columns of tokens, for M-RoPE


class ImageLayouts:
    """`marker` is what the chat template writes for an image. `layout_of` raises ValueError for a refused size."""

    def __init__(self, vision: VisionConfig, max_image_tokens: int | None, id_to_token: Callable[[int], str]) -> None:
        self._vision = vision
        self._processor: Any = load_image_processor(
            getattr(transformers, vision.processor_class), vision, max_image_tokens
        )
        self.placeholder = id_to_token(vision.image_token_id)
        self.marker = self.placeholder
        if vision.family == "qwen3_vl":
            self._opener = id_to_token(vision.token_id("vision_start"))
            self._closer = id_to_token(vision.token_id("vision_end"))
            self.marker = self._opener + self.placeholder + self._closer
        elif vision.family != "smolvlm":
            self._opener = id_to_token(vision.token_id("boi"))
            self._closer = id_to_token(vision.token_id("eoi"))
            self.marker = self._opener if vision.family == "gemma3" else self.placeholder

    def layout_of(self, width: int, height: int) -> ImageLayout:
        layouts = {"smolvlm": self._smolvlm, "gemma3": self._gemma3, "gemma4": self._gemma4, "qwen3_vl": self._qwen3_vl}
        return layouts[self._vision.family](width, height)

    def _smolvlm(self, width: int, height: int) -> ImageLayout:
        """The image's tiles row by row, and then all of it in one tile."""
        config = self._vision.config
        patches_per_side = config["vision_config"]["image_size"] // config["vision_config"]["patch_size"]
        _, num_rows, num_columns = self._processor.get_number_of_image_patches(height, width, {})
        text = ""
        for row in range(1, num_rows + 1):
            for column in range(1, num_columns + 1):
                text += f"{SMOLVLM_SEPARATOR}<row_{row}_col_{column}>{self.placeholder}"
            text += "\n\n" if row == num_rows else "\n"
        text += f"{SMOLVLM_SEPARATOR}{SMOLVLM_WHOLE_IMAGE}{self.placeholder}{SMOLVLM_SEPARATOR}"
        return ImageLayout(text, run_len=patches_per_side**2 // config.get("scale_factor", 2) ** 2)

    def _gemma3(self, width: int, height: int) -> ImageLayout:
        text = f"\n\n{self._opener}{self.placeholder}{self._closer}\n\n"
        return ImageLayout(text, run_len=self._vision.gemma3_image_tokens)

    def _gemma4(self, width: int, height: int) -> ImageLayout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        processor = self._processor
        pooling = processor.pooling_kernel_size
        height, width = get_aspect_ratio_preserving_size(
            height, width, processor.patch_size, processor.max_soft_tokens * pooling**2, pooling
        )
        num_tokens = height * width // (processor.patch_size * pooling) ** 2
        return ImageLayout(f"{self._opener}{self.placeholder}{self._closer}", run_len=num_tokens)

    def _qwen3_vl(self, width: int, height: int) -> ImageLayout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        processor = self._processor
        side = processor.patch_size * processor.merge_size
        height, width = smart_resize(height, width, side, processor.size.shortest_edge, processor.size.longest_edge)
        num_rows = height // side
        num_columns = width // side
        return ImageLayout(self.marker, run_len=num_rows * num_columns, grid=(num_rows, num_columns))
