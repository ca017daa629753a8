"""The image parts of a chat's messages."""

import base64
import os
from pathlib import Path
from typing import Any

from tokenbus.errors import InvalidRequestError

# These two are the gateway's limits.
MAX_IMAGE_BYTES = 32 << 20
MAX_EMBEDDED_IMAGE_CHARS = 68 << 20


def image_part(image: bytes | str | os.PathLike[str]) -> dict[str, Any]:
    """A part for a message's `content`, from an image file's bytes or its path. It suits the HTTP API too."""
    if isinstance(image, str | os.PathLike):
        with Path(image).open("rb") as file:
            image = file.read(MAX_IMAGE_BYTES + 1)
    if len(image) > MAX_IMAGE_BYTES:
        raise InvalidRequestError(f"the image is larger than the limit of {MAX_IMAGE_BYTES} bytes")
    # The server finds the format in the file itself.
    url = f"data:application/octet-stream;base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def count_image_chars(messages: Any) -> int:
    """The length of all image URLs. Messages of a wrong shape are left for the gateway to refuse."""
    num_chars = 0
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            match part:
                case {"image_url": {"url": str(url)}} | {"image_url": str(url)}:
                    num_chars += len(url)
    return num_chars
