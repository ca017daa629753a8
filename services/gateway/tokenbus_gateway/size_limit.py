"""The limit on the size of an HTTP body or an SDK frame: one part for its text, and one for its images."""

from dataclasses import dataclass
from typing import Any, Self

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import MAX_REQUEST_BYTES
from tokenbus_gateway.catalog import Catalog
from tokenbus_gateway.images.limits import MAX_EMBEDDED_IMAGE_CHARS, count_embedded_chars

# Parsing a request stalls every stream, so the limit on its text grows only with the model's context.
BASE_REQUEST_BYTES = 4 << 20
REQUEST_BYTES_PER_TOKEN = 16


@dataclass(frozen=True)
class SizeLimit:
    """Every refusal is a RequestError."""

    max_text_bytes: int
    max_image_bytes: int = 0

    @classmethod
    def of(cls, catalog: Catalog, *, may_be_chat: bool) -> Self:
        max_text_bytes = MAX_REQUEST_BYTES
        if num_tokens := catalog.max_total_tokens:
            max_text_bytes = min(max_text_bytes, BASE_REQUEST_BYTES + REQUEST_BYTES_PER_TOKEN * num_tokens)
        has_room_for_images = may_be_chat and catalog.may_take_images
        return cls(max_text_bytes, MAX_EMBEDDED_IMAGE_CHARS if has_room_for_images else 0)

    def check_whole(self, num_bytes: int) -> None:
        """Before the request is parsed."""
        if num_bytes > self.max_text_bytes + self.max_image_bytes:
            raise self._error()

    def check_parsed(self, num_bytes: int, body: Any) -> None:
        """After that, and before it is validated."""
        if num_bytes > self.max_text_bytes:
            self.check_text(num_bytes - count_embedded_chars(body))

    def check_text(self, num_bytes: int) -> None:
        if num_bytes > self.max_text_bytes:
            raise self._error()

    def _error(self) -> RequestError:
        cause = f"the request is larger than the limit of {self.max_text_bytes} bytes"
        if self.max_image_bytes:
            cause += f", plus {self.max_image_bytes} for encoded images"
        return RequestError(cause, "too_large")
