"""From a rendered chat with tags to token ids with placeholders, and where each image stands among them."""

from collections.abc import Callable

from tokenbus_common.errors import RequestError
from tokenbus_common.images.config import VisionConfig
from tokenbus_common.protocol.images import PromptImage
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_tokenizer.images.layouts import ImageLayout, ImageLayouts
from tokenbus_tokenizer.images.tags import TAG, digest_of, image_name

MAX_PLACEHOLDERS = 1 << 21  # in a prompt before it is cut or checked against the context


class ImagePlaceholders:
    def __init__(self, vision: VisionConfig, model: ModelInfo, id_to_token: Callable[[int], str]) -> None:
        self._layouts = ImageLayouts(vision, model.max_image_tokens, id_to_token)
        self._placeholder_id = vision.image_token_id
        self._model = model
        self.marker = self._layouts.marker

    def encode(
        self, prompt: str, digests: list[str], sizes: dict[str, tuple[int, int]], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[PromptImage]]:
        """`digests` are in the request's order, and `encode` turns text into token ids."""
        shown_digests = [digest_of(tag) for tag in TAG.findall(prompt)]
        if sorted(shown_digests) != sorted(digests):
            raise RequestError("the chat template leaves an image out, or a message's text imitates one")
        texts = TAG.sub("", prompt).split(self.marker)
        if len(texts) != len(digests) + 1 or any(self._layouts.placeholder in text for text in texts):
            raise RequestError(f"beside images, a message's text must not contain {self.marker}")

        layouts = [self._layout_of(image_name(digest, digests), *sizes[digest]) for digest in shown_digests]
        num_runs = [layout.text.count(self._layouts.placeholder) for layout in layouts]
        num_placeholders = sum(count * layout.run_len for count, layout in zip(num_runs, layouts, strict=True))
        if num_placeholders > MAX_PLACEHOLDERS:
            raise self._model.prompt_too_long(num_placeholders)
        text = texts[0] + "".join(layout.text + after for layout, after in zip(layouts, texts[1:], strict=True))
        short_ids = encode(text)
        if short_ids.count(self._placeholder_id) != sum(num_runs):
            raise RequestError(f"beside images, a message's text must not contain {self._layouts.placeholder}")

        token_ids: list[int] = []
        images = []
        position = 0  # in `short_ids`
        for digest, layout, count in zip(shown_digests, layouts, num_runs, strict=True):
            start = len(token_ids) + short_ids.index(self._placeholder_id, position) - position
            for _ in range(count):
                run = short_ids.index(self._placeholder_id, position)
                token_ids += short_ids[position:run] + [self._placeholder_id] * layout.run_len
                position = run + 1
            num_tokens = count * layout.run_len
            images.append(
                PromptImage(digest=digest, start=start, end=len(token_ids), num_tokens=num_tokens, grid=layout.grid)
            )
        return token_ids + short_ids[position:], images

    def _layout_of(self, name: str, width: int, height: int) -> ImageLayout:
        try:
            return self._layouts.layout_of(width, height)
        except ValueError as error:
            raise RequestError(f"{name}: it has {width} x {height} pixels, which the model refuses: {error}") from None


def after_truncation(images: list[PromptImage], num_cut_tokens: int) -> list[PromptImage]:
    """The images that are left when the prompt loses its first tokens."""
    if any(image.start < num_cut_tokens < image.end for image in images):
        raise RequestError("truncate_prompt_tokens would cut an image in two")
    return [
        image.model_copy(update={"start": image.start - num_cut_tokens, "end": image.end - num_cut_tokens})
        for image in images
        if image.start >= num_cut_tokens
    ]
