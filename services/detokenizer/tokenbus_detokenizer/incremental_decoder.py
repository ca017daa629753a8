"""Decodes one reply token by token, and finds its stop strings."""

import codecs

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_detokenizer.token_bytes import TokenBytes

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class IncrementalDecoder:
    """Releases text that is final, and holds back half a character or what may be the start of a stop string.

    The released text depends on the tokens alone. So a decoder that is given the `delivered_token_ids` of an
    earlier attempt goes on exactly where that attempt's text ended. `markers` are the texts that the output
    parser looks for. A special token in one is decoded in spite of `skip_special_tokens`.
    """

    def __init__(
        self,
        token_bytes: TokenBytes,
        sampling: SamplingParams,
        delivered_token_ids: list[int],
        markers: tuple[str, ...] = (),
        strip_prefix_space: bool = False,
    ) -> None:
        self.stop_string: str | None = None  # the one that has ended the reply
        self._token_bytes = token_bytes
        self._stop_strings = sampling.stop
        self._max_stop_len = max(map(len, sampling.stop), default=0)
        self._include_stop_string = sampling.include_stop_str_in_output
        self._min_tokens_left = sampling.min_tokens - len(delivered_token_ids)
        self._skipped_token_ids = token_bytes.special_outside(markers) if sampling.skip_special_tokens else set()
        self._utf8 = _Utf8Decoder("replace")
        self._held_text = ""
        self._prefix_to_strip = token_bytes.prefix if strip_prefix_space else b""

        delivered_bytes = b"".join(map(self._next_bytes, delivered_token_ids))
        self.delivered_text = self._release(self._utf8.decode(delivered_bytes))

    def add(self, token_id: int) -> str:
        """Returns the text that this token releases."""
        new_text = self._utf8.decode(self._next_bytes(token_id))
        if not self._stop_strings:
            return new_text
        text = self._held_text + new_text
        self._min_tokens_left -= 1
        if self._min_tokens_left < 0:
            match = self._find_stop(text)
            if match:
                start, end = match
                self.stop_string = text[start:end]
                return text[: end if self._include_stop_string else start]
        return self._release(text)

    def flush(self) -> str:
        """Returns the text that is still held back when the reply ends."""
        if self.stop_string:
            return ""
        return self._held_text + self._utf8.decode(b"", final=True)

    def _next_bytes(self, token_id: int) -> bytes:
        data = b"" if token_id in self._skipped_token_ids else self._token_bytes[token_id]
        if self._prefix_to_strip and data:
            data = data.removeprefix(self._prefix_to_strip)
            self._prefix_to_strip = b""
        return data

    def _find_stop(self, text: str) -> tuple[int, int] | None:
        """The start and end of a stop string that the new text completes. The match that starts earliest wins."""
        matches = []
        for stop in self._stop_strings:
            # A match that lies wholly in the held text came before `min_tokens` was reached, and does not count.
            search_from = max(0, len(self._held_text) - len(stop) + 1)
            start = text.find(stop, search_from)
            if start >= 0:
                matches.append((start, start + len(stop)))
        return min(matches, default=None)

    def _release(self, text: str) -> str:
        """Holds back the longest suffix of the text that begins a stop string, and returns the rest."""
        for start in range(max(0, len(text) - self._max_stop_len), len(text)):
            suffix = text[start:]
            if any(len(stop) > len(suffix) and stop.startswith(suffix) for stop in self._stop_strings):
                self._held_text = suffix
                return text[:start]
        self._held_text = ""
        return text
