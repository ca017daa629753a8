"""The bytes that each token stands for."""

import re
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from tokenbus_common.errors import FatalError
from tokenbus_common.model.vocabulary import decoder_steps

# Byte-level vocabularies write a printable Latin-1 byte as itself, and the others in order from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenBytes(dict[int, bytes]):
    """Maps a token to its bytes. An id that the tokenizer lacks, as in a padded vocabulary, has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token for token, entry in added.items() if entry.special}
        self._tokenizer = tokenizer
        steps = decoder_steps(tokenizer)
        self._spell = _speller(steps)
        self.prefix = b" " if any(map(_strips, steps)) else b""  # what the tokenizer puts ahead of a text's first word
        self.update({token: entry.content.encode() for token, entry in added.items() if entry.special})

    def __missing__(self, token: int) -> bytes:
        self[token] = spelled = self._spell(self._tokenizer.id_to_token(token) or "")
        return spelled


def _strips(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["content"] == " " and step["start"])


def _speller(steps: list[dict[str, Any]]) -> Callable[[str], bytes]:
    replacements: list[tuple[str, str]] = []
    kinds = set()
    for step in steps:
        kinds.add(step["type"])
        if step["type"] == "Metaspace":
            replacements.append((step["replacement"], " "))
        elif step["type"] == "Replace" and "String" in step["pattern"]:
            replacements.append((step["pattern"]["String"], step["content"]))
        elif step["type"] not in ("ByteLevel", "ByteFallback", "Fuse", "Strip"):
            raise FatalError(f"tokenizer.json has a decoder of the kind {step['type']}, which is not supported")

    def spell(token: str) -> bytes:
        if "ByteFallback" in kinds and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        for old, new in replacements:
            token = token.replace(old, new)
        if "ByteLevel" in kinds and all(character in _BYTE_OF for character in token):
            return b"".join(map(_BYTE_OF.__getitem__, token))
        return token.encode()

    return spell
