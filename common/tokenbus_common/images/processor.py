"""transformers' image processor, in its version for Pillow, which needs neither torch nor torchvision."""

from typing import Any

from tokenbus_common.images.config import VisionConfig


def load_image_processor(processor_class: Any, vision: VisionConfig, max_image_tokens: int | None) -> Any:
    """The caller gets `vision.processor_class` from transformers, which the light services must not import."""
    processor = processor_class.from_dict(vision.processor_settings)
    if vision.family == "gemma3":
        processor.do_pan_and_scan = False  # as in every published config
    if max_image_tokens:  # Qwen's "edges" are counts of pixels.
        max_pixels = max_image_tokens * (processor.patch_size * processor.merge_size) ** 2
        processor.size.longest_edge = min(processor.size.longest_edge, max_pixels)
        processor.size.shortest_edge = min(processor.size.shortest_edge, max_pixels)
    return processor
