"""Images on the bus. A request names each by its digest, and whoever needs the bytes asks the request's gateway."""

import hashlib
from typing import Literal

from tokenbus_common.protocol.records import Record

MAX_IMAGE_BYTES = 32 << 20  # of one file
MAX_IMAGE_PIXELS = 64_000_000  # a phone's largest usual photo has 50 million
DIGEST_URL_PREFIX = "sha256:"  # A gateway gives each image part a URL of this and the digest. No client may.


def image_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class GetImage(Record):
    """Tokenizer or worker to gateway. The hub passes it and its answer on unopened."""

    type: Literal["get_image"] = "get_image"
    digest: str


class ImageBytes(Record):
    """Gateway to tokenizer or worker: the file, as the client sent it."""

    type: Literal["image_bytes"] = "image_bytes"
    digest: str
    data: bytes | None  # None if no open request has the image


class PromptImage(Record):
    """Where an image stands in a prompt. Only some of those tokens may be its placeholders."""

    digest: str
    start: int  # the first placeholder's position
    end: int  # the position after the last
    num_tokens: int  # its placeholders
    grid: tuple[int, int] = (0, 0)  # its rows and columns of tokens, for a model with M-RoPE


class EncodeImage(Record):
    """Run the vision encoder, beside the steps. Every rank answers with an ImageEncoded."""

    id: int
    digest: str
    num_tokens: int
    gateway: str  # which has the bytes


class ImageUpdate(Record):
    """The part of a Step that concerns the encoded images."""

    dropped_ids: list[int]  # A sequence that has been admitted keeps its own images all the same.
    new_images: list[EncodeImage]


class ImageEncoded(Record):
    type: Literal["image_encoded"] = "image_encoded"
    id: int
    failure: str | None = None
