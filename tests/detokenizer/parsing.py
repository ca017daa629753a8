"""Feeds chunks of text to an OutputParser, and joins what it returns."""

from dataclasses import dataclass, field

from tokenbus_detokenizer.output_parser import OutputParser

TOOL_NAMES = ["add", "add_more"]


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


def parse_chunks(chunks, config):
    parser = OutputParser(config)
    parsed = Parsed()
    for index, chunk in enumerate(chunks):
        delta = parser.add(chunk, is_final=index == len(chunks) - 1)
        parsed.extend(delta.reasoning, delta.content, delta.calls)
    return parsed
