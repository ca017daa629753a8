"""Builds the image parts of a chat's messages."""

from tokenbus_common.protocol.images import DIGEST_URL_PREFIX
from tokenbus_common.protocol.request import Chat, ImagePart, ImageUrl


def image_part(url: str) -> ImagePart:
    return ImagePart(type="image_url", image_url=ImageUrl(url=url))


def with_digest_urls(chat: Chat, digests: list[str]) -> Chat:
    """The chat as it goes on the bus, where each image is named by its file's digest."""
    digest_parts = (image_part(DIGEST_URL_PREFIX + digest) for digest in digests)
    messages = []
    for message in chat.messages:
        if not message.image_parts:
            messages.append(message)
            continue
        content = [next(digest_parts) if isinstance(part, ImagePart) else part for part in message.content]
        messages.append(message.model_copy(update={"content": content}))
    return chat.model_copy(update={"messages": messages})
