"""The limits on a chat's images, and the checks that come before any image is decoded or downloaded."""

from typing import Any

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.images import MAX_IMAGE_BYTES
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import Chat

MAX_REQUEST_IMAGE_BYTES = 48 << 20  # of the files of one request together
MAX_EMBEDDED_IMAGE_CHARS = 68 << 20  # the room for those files in a body, as base64 with line breaks
MAX_OPEN_IMAGE_BYTES = 1 << 30  # of memory, for the files and the data URLs of all open requests
ROLES_WITH_IMAGES = ("user", "tool")

# The keys that lead to image parts, in the bodies of all APIs and in the SDK's requests.
_KEYS_ABOVE_IMAGES = ("chat", "messages", "input", "content", "output")
_MAX_IMAGE_DEPTH = 6  # of the lists and maps above an image, which is deepest in a tool's result


class ImageError(Exception):
    """What is wrong with one image. The message quotes neither its data nor its URL's path."""

    def at(self, index: int, num_images: int) -> RequestError:
        return RequestError(f"image {index + 1} of {num_images}: {self}")


def check_roles(chat: Chat) -> None:
    for message in chat.messages:
        if message.role not in ROLES_WITH_IMAGES and message.image_parts:
            raise RequestError(f"only user and tool messages may have an image, and one of role {message.role} has")


# The live page's chat.js knows the refusals of too many images and of too many bytes by their words.
def check_count(num_images: int, model: ModelInfo) -> None:
    if not model.max_images:
        raise RequestError(f"the model {model.name} takes only text, and the request has an image")
    if num_images > model.max_images:
        raise RequestError(f"the request has {num_images} images; the limit is {model.max_images}")


def check_sizes(num_file_bytes: int, num_request_bytes: int) -> None:
    """`num_request_bytes` counts this file and the ones before it."""
    if num_file_bytes > MAX_IMAGE_BYTES:
        raise ImageError(f"it is larger than the limit of {MAX_IMAGE_BYTES} bytes")
    if num_request_bytes > MAX_REQUEST_IMAGE_BYTES:
        raise ImageError(f"with it the request's images pass the limit of {MAX_REQUEST_IMAGE_BYTES} bytes together")


def count_embedded_chars(body: Any) -> int:
    """The characters of a parsed body that are images and not text. The body has not been validated yet."""
    num_chars = 0
    level = [body]
    for _ in range(_MAX_IMAGE_DEPTH + 1):
        children: list[Any] = []
        for value in level:
            if isinstance(value, list):
                children += [entry for entry in value if isinstance(entry, dict)]
            elif isinstance(value, dict):
                num_chars += len(_embedded_image(value))
                children += [value[key] for key in _KEYS_ABOVE_IMAGES if key in value]
        level = children
    return num_chars


def _embedded_image(part: dict[Any, Any]) -> str:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url
        case {"type": "image_url" | "input_image", "image_url": str(url)}:
            return url
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return data
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return url
    return ""
