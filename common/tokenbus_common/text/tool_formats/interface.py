"""What a tool-call format must say about itself: how to write a call, for grammars, and how to spot one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """A call is its head, which has the name, and then its arguments as one JSON object."""

    sign: str  # a chat template that has this text uses this format
    markers: tuple[str, ...]  # may be single special tokens

    # Written: opening, head, arguments, {separator, head, arguments}, closing. NAME stands for the tool's name.
    opening: str
    head: str
    separator: str
    closing: str

    # Read, as regular expressions that are more lenient. NAME stands for a group that matches a tool's name.
    first: str  # up to the first call's arguments
    further: str  # from the end of one call's arguments up to the next one's
    end: str  # after the last call's arguments


SPACE = r"\s{0,16}"


def json_head(key: str) -> str:
    return SPACE.join([r"\{", '"name"', ":", '"NAME"', ",", f'"{key}"', ":", r"(?=\{)"])
