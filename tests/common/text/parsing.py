"""Feeds chunks of text to an OutputParser, and joins what it returns."""

import json
import random
from dataclasses import dataclass, field

from tokenbus_common.protocol.records import ParserConfig, ReasoningMarkers
from tokenbus_common.text.output_parser import OutputParser

THINK = ReasoningMarkers(opener="<think>", closer="</think>")
TOOLS = {"add": {}, "add_more": {}}


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # names and arguments

    def extend(self, reasoning, content, call_deltas):
        self.reasoning += reasoning
        self.content += content
        for delta in call_deltas:
            if delta.name:
                self.calls.append((delta.name, ""))
            assert delta.index == len(self.calls) - 1
            name, arguments = self.calls[-1]
            self.calls[-1] = (name, arguments + delta.arguments)

    @property
    def loaded_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse_chunks(chunks, config, was_cut=False):
    parser = OutputParser(config)
    parsed = Parsed()
    for index, chunk in enumerate(chunks):
        delta = parser.add(chunk, is_final=index == len(chunks) - 1, was_cut=was_cut)
        parsed.extend(delta.reasoning, delta.content, delta.calls)
    return parsed


def random_chunks(text, sizes):
    rng = random.Random(0)
    chunks = []
    while text:
        size = rng.choice(sizes)
        chunks.append(text[:size])
        text = text[size:]
    return chunks


def parse(text, was_cut=False, **fields):
    """Parses the text whole, by single characters and in random chunks. All of them must agree."""
    config = ParserConfig(**{"tools": TOOLS} | fields)
    parsed = parse_chunks([text], config, was_cut)
    for sizes in ([1], [1, 2, 3, 7]):
        assert parse_chunks(random_chunks(text, sizes), config, was_cut) == parsed
    return parsed
