"""Decodes `data:` URLs, a slice at a time. The media type is not read, since the tokenizer goes by the file itself."""

import binascii
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from tokenbus_gateway.images.limits import ImageError

MAX_HEADER_CHARS = 1024  # before the comma
SLICE_CHARS = 128 << 10

_ESCAPE_CHARS = len("%2B")
_BASE64_GROUP_CHARS = 4
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE_AND_PADDING = b" \t\r\n="


def is_data_url(url: str) -> bool:
    return url[:MAX_HEADER_CHARS].lstrip().lower().startswith("data:")


def min_file_bytes(url: str) -> int:
    """A low estimate of the file's size, from the URL's length. Raises ImageError for a URL with no data."""
    start, is_base64 = _parse_header(url)
    num_chars = len(url) - start
    if not is_base64:
        return num_chars // _ESCAPE_CHARS
    if "\n" in url or "%" in url:  # Line breaks and escapes add up to an eighth.
        return num_chars * 2 // 3
    return num_chars * 3 // 4 - url[-2:].count("=")


def decode_in_slices(url: str) -> Iterator[bytes]:
    """The file's bytes. Each step takes a few milliseconds at most. Raises ImageError."""
    start, is_base64 = _parse_header(url)
    slices = _unquoted_slices(url, start)
    return _decode_base64(slices) if is_base64 else slices


def _parse_header(url: str) -> tuple[int, bool]:
    """Where the data starts, and whether it is base64."""
    header, comma, _ = url[:MAX_HEADER_CHARS].partition(",")
    if not comma:
        raise ImageError("a data URL must look like data:image/png;base64,DATA")
    return len(header) + 1, header.rstrip().lower().endswith("base64")


def _unquoted_slices(url: str, start: int) -> Iterator[bytes]:
    while start < len(url):
        end = start + SLICE_CHARS
        cut_escape = url.find("%", end - _ESCAPE_CHARS + 1, end)
        if cut_escape >= 0:
            end = cut_escape
        yield unquote_to_bytes(url[start:end].encode(errors="replace"))
        start = end


def _decode_base64(slices: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    try:
        for text in slices:
            digits = rest + text.translate(_FROM_URL_SAFE, delete=_WHITESPACE_AND_PADDING)
            num_whole = len(digits) - len(digits) % _BASE64_GROUP_CHARS
            rest = digits[num_whole:]
            yield binascii.a2b_base64(digits[:num_whole], strict_mode=True)
        if rest:
            yield binascii.a2b_base64(rest.ljust(_BASE64_GROUP_CHARS, b"="), strict_mode=True)
    except binascii.Error:
        raise ImageError("its data is not valid base64") from None
