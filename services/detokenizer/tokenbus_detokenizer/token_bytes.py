"""The bytes that each token of a vocabulary decodes to."""

import re
from typing import Any

from tokenizers import Tokenizer

from tokenbus_common.errors import FatalError
from tokenbus_common.model.vocabulary import decoder_steps

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the other bytes in order from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable}
    for index, byte in enumerate(unprintable):
        alphabet[chr(0x100 + index)] = byte
    return alphabet


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, bytes]):
    """Maps a token id to its bytes, and is filled on demand. An id that only pads the vocabulary has no bytes.

    `special` holds the ids of the special tokens. `prefix` is the space that the tokenizer puts ahead of a text's
    first word, or is empty.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        steps = decoder_steps(tokenizer)
        step_types = {step["type"] for step in steps}
        self._tokenizer = tokenizer
        self._is_byte_level = "ByteLevel" in step_types
        self._has_byte_fallback = "ByteFallback" in step_types
        self._replacements = _read_replacements(steps)
        self.prefix = b" " if any(map(_strips_prefix_space, steps)) else b""
        self.special: set[int] = set()
        self._special_outside: dict[tuple[str, ...], set[int]] = {}
        for token_id, added_token in tokenizer.get_added_tokens_decoder().items():
            if added_token.special:
                self.special.add(token_id)
                self[token_id] = added_token.content.encode()

    def special_outside(self, markers: tuple[str, ...]) -> set[int]:
        """The special tokens that are no part of any of the markers."""
        if markers not in self._special_outside:
            in_markers = {each for each in self.special if any(self[each].decode() in marker for marker in markers)}
            self._special_outside[markers] = self.special - in_markers
        return self._special_outside[markers]

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = self._decode(self._tokenizer.id_to_token(token_id) or "")
        return self[token_id]

    def _decode(self, token: str) -> bytes:
        fallback = _BYTE_FALLBACK_TOKEN.fullmatch(token)
        if fallback and self._has_byte_fallback:
            return bytes.fromhex(fallback[1])
        for old, new in self._replacements:
            token = token.replace(old, new)
        if self._is_byte_level and all(char in _BYTE_LEVEL_ALPHABET for char in token):
            return bytes(_BYTE_LEVEL_ALPHABET[char] for char in token)
        return token.encode()


def _strips_prefix_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["content"] == " " and step["start"])


def _read_replacements(steps: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """The old and new strings of the decoder's replacing steps. Refuses a step that TokenBytes cannot reproduce."""
    replacements = []
    for step in steps:
        if step["type"] == "Metaspace":
            replacements.append((step["replacement"], " "))
        elif step["type"] == "Replace" and "String" in step["pattern"]:
            replacements.append((step["pattern"]["String"], step["content"]))
        elif step["type"] not in ("ByteLevel", "ByteFallback", "Fuse", "Strip"):
            raise FatalError(f"tokenizer.json has a decoder of the kind {step['type']}, which is not supported")
    return replacements
