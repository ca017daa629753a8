"""One reply's text. What it releases depends on the tokens alone, so a replay finds its place exactly."""

import codecs
from collections.abc import Collection

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_detokenizer.token_bytes import TokenBytes

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class IncrementalDecoder:
    def __init__(
        self,
        spelling: TokenBytes,
        sampling: SamplingParams,
        delivered: list[int],
        markers: Collection[str] = (),
        new: bool = False,
    ) -> None:
        self.stopped = False  # at a stop string
        self._spelling, self._stops = spelling, sampling.stop
        self._keeps_stop = sampling.include_stop_str_in_output
        self._hidden = spelling.special if sampling.skip_special_tokens else set()
        if markers:
            self._hidden = {token for token in self._hidden if spelling[token].decode() not in markers}
        self._unstoppable = sampling.min_tokens - len(delivered)  # tokens yet to come that cannot stop it
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""  # might be the start of a stop string
        self._prefix = spelling.prefix if new else b""  # until the first bytes have come
        spelled = b"".join(map(self._spell, delivered))
        self.replayed = self._hold(self._utf8.decode(spelled))  # what the delivered tokens have released

    def add(self, token: int) -> str:
        """The text that this token releases."""
        fresh = self._utf8.decode(self._spell(token))
        if not self._stops:
            return fresh
        text, seen = self._held + fresh, len(self._held)
        self._unstoppable -= 1
        if self._unstoppable < 0:
            found = [(text.find(stop, max(0, seen - len(stop) + 1)), len(stop)) for stop in self._stops]
            if first := min((each for each in found if each[0] >= 0), default=None):
                self.stopped = True
                return text[: sum(first) if self._keeps_stop else first[0]]
        return self._hold(text)

    def _spell(self, token: int) -> bytes:
        spelled = b"" if token in self._hidden else self._spelling[token]
        if self._prefix and spelled:
            spelled, self._prefix = spelled.removeprefix(self._prefix), b""
        return spelled

    def _hold(self, text: str) -> str:
        """Keep back the longest end of the text that begins a stop string, and return the rest."""
        places = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        cut = next((at for at in places if self._begins_a_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._utf8.decode(b"", final=True)

    def _begins_a_stop(self, tail: str) -> bool:
        return any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops)
