"""What describes a tool-call format: the text that writes a call, and the patterns that find one."""

from dataclasses import dataclass

# Bounded, so that a parser never holds back more than a little text while it waits for a marker.
SPACE = r"\s{0,16}"


@dataclass(frozen=True)
class ToolFormat:
    """A call is a header, which holds the tool's name, and then the arguments as one JSON object.

    A run of calls is written as: opening, header, arguments, {separator, header, arguments}, closing.
    The patterns are regular expressions, and accept more variants than are written.
    NAME stands for the tool's name, in the header and in the patterns.
    """

    template_hint: str  # A chat template that contains this text uses this format.
    markers: tuple[str, ...]  # A vocabulary may have a special token for any of these.

    opening: str
    header: str
    separator: str
    closing: str

    first_call_pattern: str  # Matches up to the first call's arguments.
    next_call_pattern: str  # Matches from the end of one call's arguments up to the next call's arguments.
    closing_pattern: str  # Matches what follows the last call's arguments.

    def header_for(self, tool_name: str) -> str:
        return self.header.replace("NAME", tool_name)

    def write_calls(self, calls: list[tuple[str, str]]) -> str:
        """The text of a run of calls, given as pairs of a tool's name and its arguments in JSON."""
        written = [self.header_for(name) + arguments for name, arguments in calls]
        return self.opening + self.separator.join(written) + self.closing


def json_header_pattern(arguments_key: str) -> str:
    """Matches `{"name": "NAME", "arguments": ` where an object follows."""
    return SPACE.join([r"\{", '"name"', ":", '"NAME"', ",", f'"{arguments_key}"', ":", r"(?=\{)"])
