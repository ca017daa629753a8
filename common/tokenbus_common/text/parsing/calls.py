"""Collects the tool calls that a parser finds, as deltas whose arguments are JSON."""

import json
from collections.abc import Collection, Mapping
from hashlib import blake2b

from tokenbus_common.protocol.output import ToolCallDelta
from tokenbus_common.protocol.records import ParserConfig

CALL_ID_LENGTH = 9  # Mistral's chat templates accept no other length.


def call_id(seed: str) -> str:
    return blake2b(seed.encode()).hexdigest()[:CALL_ID_LENGTH]


class CallCollector:
    """A parser calls `begin`, then `write` or `write_key` as the arguments come, and `end` if they were complete."""

    def __init__(self, config: ParserConfig) -> None:
        self.tools: Mapping[str, Mapping[str, list[str]]] = config.tools
        self.names: list[str] = []  # of the calls that have begun
        self.is_open = False
        self.is_full = False  # The request allows only one call, and that call is complete.
        self._config = config
        self._deltas: list[ToolCallDelta] = []
        self._arguments: list[str] = []  # written, and not yet in a delta
        self._has_keys = False

    def begin(self, name: str) -> None:
        if self.is_full:
            return
        self._flush()
        index = len(self.names)
        self._deltas.append(ToolCallDelta(index=index, id=call_id(f"{self._config.call_salt} {index}"), name=name))
        self.names.append(name)
        self.is_open = True
        self._has_keys = False

    def write(self, json_text: str) -> None:
        if not self.is_full:
            self._arguments.append(json_text)

    def end(self) -> None:
        self.is_open = False
        self.is_full = not self._config.parallel_calls

    def write_key(self, key: str) -> Collection[str]:
        """Begins a member of the arguments' object. Returns the JSON types that the tool's schema allows for it."""
        self.write((", " if self._has_keys else "{") + json.dumps(key, ensure_ascii=False) + ": ")
        self._has_keys = True
        return self.tools.get(self.names[-1], {}).get(key, ())

    def end_object(self) -> None:
        """Ends a call whose arguments were written by `write_key`."""
        self.write("}" if self._has_keys else "{}")
        self.end()

    def take_deltas(self) -> list[ToolCallDelta]:
        self._flush()
        deltas = self._deltas
        self._deltas = []
        return deltas

    def _flush(self) -> None:
        if arguments := "".join(self._arguments):
            self._deltas.append(ToolCallDelta(index=len(self.names) - 1, arguments=arguments))
        self._arguments = []
