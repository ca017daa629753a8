"""The chunks in which the request table hands a reply to the HTTP and SDK frontends."""

import itertools
from dataclasses import dataclass, field

from tokenbus_common.protocol.output import OutputExtras, PositionLogprobs, ToolCallDelta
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
    """A part of a reply.

    A reply begins with an empty chunk, once the request has passed every check. Only the last chunk has the usage.
    """

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    extra: OutputExtras = NO_EXTRA
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    stop_string: str | None = None  # the one that ended the reply
    vector: list[float] | None = None  # the embedding
    num_prompt_tokens: int = 0  # in the opening chunk

    @property
    def opening(self) -> bool:
        """Whether this is the empty chunk that begins a reply."""
        return not self.token_ids and self.usage is None


def split_calls(deltas: list[ToolCallDelta]) -> tuple[list[ToolCallDelta], list[ToolCallDelta]]:
    """Return the deltas that continue an open tool call, and those from the start of the next call on."""
    continuations = list(itertools.takewhile(lambda delta: not delta.name, deltas))
    return continuations, deltas[len(continuations) :]


def merge_calls(deltas: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """Return one delta for each tool call, with all of the call's arguments."""
    deltas_by_index: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        deltas_by_index.setdefault(delta.index, []).append(delta)

    merged = []
    for call_deltas in deltas_by_index.values():
        arguments = "".join(delta.arguments for delta in call_deltas)
        merged.append(call_deltas[0].model_copy(update={"arguments": arguments}))
    return merged


def join(chunks: list[OutputChunk]) -> OutputChunk:
    """Concatenate consecutive chunks of one reply."""
    token_ids: list[int] = []
    for chunk in chunks:
        token_ids += chunk.token_ids
    last = chunks[-1]
    return OutputChunk(
        text="".join(chunk.text for chunk in chunks),
        token_ids=token_ids,
        extra=_join_extras([chunk.extra for chunk in chunks if chunk.extra is not NO_EXTRA]),
        finish_reason=last.finish_reason,
        usage=last.usage,
        stop_string=last.stop_string,
        vector=last.vector,
    )


def _join_extras(extras: list[OutputExtras]) -> OutputExtras:
    call_deltas: list[ToolCallDelta] = []
    logprobs: list[PositionLogprobs] = []
    prompt_logprobs: list[PositionLogprobs] = []
    for extra in extras:
        call_deltas += extra.calls
        logprobs += extra.logprobs
        prompt_logprobs += extra.prompt_logprobs
    return OutputExtras(
        reasoning="".join(extra.reasoning for extra in extras),
        calls=merge_calls(call_deltas),
        logprobs=logprobs,
        echo="".join(extra.echo for extra in extras),
        prompt_logprobs=prompt_logprobs,
    )
