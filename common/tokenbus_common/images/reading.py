"""From a client's file to the upright RGB picture that the model sees."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from tokenbus_common.errors import MAX_CAUSE_CHARS
from tokenbus_common.protocol.images import MAX_IMAGE_PIXELS

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # A phone's JPEG of several pictures (MPO) counts as a JPEG.
BACKGROUND = "white"
SIXTEEN_BIT_SCALE = 1 / 257

Image.MAX_IMAGE_PIXELS = None  # `read_image` has a lower limit, and states it.


class UnreadableImageError(Exception):
    """The message is for the client, and completes "it ..."."""


def read_image(data: bytes) -> Image.Image:
    """The first frame. Only the header is read before the size is checked."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise UnreadableImageError(
                f"has {image.width} x {image.height} pixels; the limit is {MAX_IMAGE_PIXELS:,} in all"
            )
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except UnidentifiedImageError:
        raise UnreadableImageError("is no PNG, JPEG, WebP or GIF file") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnreadableImageError(f"is damaged: {str(error)[:MAX_CAUSE_CHARS]}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys, and not scale them.
        image = image.convert("I").point(lambda value: value * SIXTEEN_BIT_SCALE + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
