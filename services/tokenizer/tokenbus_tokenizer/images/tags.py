"""Tags: text that names an image by its digest while a chat is rewritten, which may reorder it, and rendered."""

import re

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import ChatMessage, ImagePart

TAG = re.compile(r"(\[\[image:[0-9a-f]+\]\])")


def digest_of(tag: str) -> str:
    return tag.removeprefix("[[image:").removesuffix("]]")


def image_name(digest: str, digests: list[str]) -> str:
    """For an error. `digests` are in the request's order."""
    return f"image {digests.index(digest) + 1} of {len(digests)}"


def with_tags(message: ChatMessage) -> ChatMessage:
    """The message with one text, in which each image is a tag."""
    if isinstance(message.content, str) or not message.image_parts:
        return message
    text = ""
    follows_text = False
    for part in message.content:
        if isinstance(part, ImagePart):
            text += f"[[image:{part.digest}]]"
        else:
            text += f"\n{part.text}" if follows_text else part.text
        follows_text = not isinstance(part, ImagePart)
    return message.model_copy(update={"content": text})


def add_markers(message: Json, marker: str, takes_image_parts: bool) -> None:
    """Put the model's marker ahead of each tag. In a user's message the template writes it, if it can."""
    text = message["content"]
    if not isinstance(text, str) or not TAG.search(text):  # Beside calls or reasoning it may be None or a list.
        return
    if message["role"] != "user" or not takes_image_parts:
        message["content"] = TAG.sub(lambda match: marker + match[0], text)
        return
    parts: list[Json] = []
    for piece in filter(None, TAG.split(text)):
        if TAG.fullmatch(piece):
            parts.append({"type": "image"})
        parts.append({"type": "text", "text": piece})
    message["content"] = parts
