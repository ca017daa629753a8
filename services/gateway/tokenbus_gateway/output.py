"""A reply, or a part of one, as the table hands it to either face."""

from dataclasses import dataclass, field

from tokenbus_common.protocol.output import OutputExtras, ToolCallDelta
from tokenbus_common.protocol.request import FinishReason

NO_EXTRA = OutputExtras()


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0


@dataclass
class OutputChunk:
    """A reply begins with an empty piece, once the request has passed every check. Its last piece has the usage."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    extra: OutputExtras = NO_EXTRA
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    at_stop_string: bool = False
    vector: list[float] | None = None

    @property
    def opening(self) -> bool:
        return not self.token_ids and self.usage is None


def merge_calls(parts: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """One part for each call."""
    calls: dict[int, list[ToolCallDelta]] = {}
    for part in parts:
        calls.setdefault(part.index, []).append(part)
    return [own[0].model_copy(update={"arguments": "".join(part.arguments for part in own)}) for own in calls.values()]


def join(pieces: list[OutputChunk]) -> OutputChunk:
    extras, last = [piece.extra for piece in pieces if piece.extra is not NO_EXTRA], pieces[-1]
    extra = OutputExtras(
        reasoning="".join(extra.reasoning for extra in extras),
        calls=merge_calls([part for extra in extras for part in extra.calls]),
        logprobs=[detail for extra in extras for detail in extra.logprobs],
        echo="".join(extra.echo for extra in extras),
        prompt_logprobs=[detail for extra in extras for detail in extra.prompt_logprobs],
    )
    text, tokens = "".join(piece.text for piece in pieces), [token for piece in pieces for token in piece.token_ids]
    return OutputChunk(text, tokens, extra, last.finish_reason, last.usage, last.at_stop_string, last.vector)
