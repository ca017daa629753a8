"""The replies of the SDK protocol that carry output or an error."""

from typing import Any

from tokenbus_common.protocol.output import OutputExtras, PositionLogprobs
from tokenbus_gateway.output import NO_EXTRA, OutputChunk

Reply = dict[str, Any]


def error_reply(request_id: int | None, code: str, message: str, retry_after: int | None = None) -> Reply:
    """An error without a request id concerns the whole connection."""
    reply: Reply = {"type": "error", "id": request_id, "code": code, "message": message}
    if retry_after:
        reply["retry_after"] = retry_after
    return reply


def piece_reply(request_id: int, chunk: OutputChunk) -> Reply:
    reply = {"type": "piece", "id": request_id, "text": chunk.text, "token_ids": chunk.token_ids}
    if chunk.extra is not NO_EXTRA:
        reply |= _non_empty_fields(chunk.extra)
    if chunk.vector:
        reply["vector"] = chunk.vector
    if chunk.usage:
        reply["finish_reason"] = chunk.finish_reason
        reply["usage"] = vars(chunk.usage)
    return reply


def _non_empty_fields(extra: OutputExtras) -> dict[str, Any]:
    fields = extra.model_dump(exclude={"logprobs", "prompt_logprobs"}, exclude_defaults=True)
    if extra.logprobs:
        fields["logprobs"] = list(map(_logprob_fields, extra.logprobs))
    if extra.prompt_logprobs:
        fields["prompt_logprobs"] = list(map(_logprob_fields, extra.prompt_logprobs))
    return fields


def _logprob_fields(position: PositionLogprobs) -> dict[str, Any]:
    """The protocol has a map for each token, where the bus has columns."""
    fields = position.chosen._asdict()
    top = position.top
    if top:
        fields["top"] = [token._asdict() for token in top]
    return fields
