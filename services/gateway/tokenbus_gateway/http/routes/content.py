"""Builds the content of a chat's message from the texts and images of another API."""

import itertools
from collections.abc import Iterable

from tokenbus_common.protocol.request import ImagePart, TextPart

FILE_ID_REFUSAL = "an image cannot be given by file_id, since nothing is stored; send its data or its URL"


def chat_content(pieces: Iterable[str | ImagePart]) -> str | list[TextPart | ImagePart]:
    """Adjacent texts become the lines of one. Without an image the content is a string."""
    parts: list[TextPart | ImagePart] = []
    for is_text, group in itertools.groupby(pieces, key=lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append(TextPart.model_construct(type="text", text="\n".join(map(str, group))))
        else:
            parts += [piece for piece in group if isinstance(piece, ImagePart)]
    match parts:
        case []:
            return ""
        case [TextPart(text=text)]:
            return text
    return parts
