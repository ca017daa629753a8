"""One attempt's reply: from each token to its text, and to what else the request has asked for."""

from tokenbus_common.protocol.output import OutputEnd, OutputExtras, PositionLogprobs, StartOutput
from tokenbus_common.protocol.records import Logprobs
from tokenbus_common.protocol.request import FinishReason
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.tracing import Span
from tokenbus_detokenizer.incremental_decoder import IncrementalDecoder
from tokenbus_detokenizer.output_parser import THINK_MARKERS, OutputParser
from tokenbus_detokenizer.token_bytes import TokenBytes


class Reply:
    def __init__(self, spelling: TokenBytes, opening: StartOutput) -> None:
        self.gateway, self.span = opening.route.gateway, Span("detokenize", opening.route.traceparent)
        self.end: OutputEnd | None = None
        self._spelling, self._cached_tokens, reading = spelling, opening.num_cached_tokens, opening.parser_config
        self._echo = opening if opening.echo_token_ids else None
        self._splitter = OutputParser(reading) if reading.reasoning != "off" or reading.tool_format else None
        markers = [*THINK_MARKERS] if reading.reasoning != "off" else []
        markers += TOOL_FORMATS[reading.tool_format].markers if reading.tool_format else ()
        self._text = IncrementalDecoder(
            spelling, opening.sampling, opening.output_token_ids, markers, reading.strip_prefix_space
        )
        if self._splitter:
            self._splitter.add(self._text.replayed)

    def add(self, token: int, reason: FinishReason | None, score: Logprobs | None) -> tuple[str, OutputExtras | None]:
        """Sets `end` if this token is the last."""
        text = "" if reason == "stop" else self._text.add(token)  # a stop token is counted, not spelled
        reason = "stop" if self._text.stopped else reason
        text += self._text.flush() if reason else ""
        extra: dict[str, object] = {"logprobs": [self._detail(token, score)]} if score else {}
        if self._splitter:
            parts = self._splitter.add(text, last=bool(reason))
            text = parts.text
            if parts.reasoning or parts.calls:
                extra |= {"reasoning": parts.reasoning, "calls": parts.calls}
            if self._splitter.done or (self._splitter.calls and reason == "stop"):
                reason = "tool_calls"
        if echo := self._echo:
            self._echo = None
            spelled = b"".join(map(self._spelling.__getitem__, echo.echo_token_ids))
            extra["echo"] = spelled.removeprefix(self._spelling.prefix).decode(errors="replace")
            if score:
                extra["prompt_logprobs"] = list(map(self._detail, echo.echo_token_ids, [None, *echo.prompt_logprobs]))
        if reason:
            self.end = OutputEnd(
                finish_reason=reason, num_cached_tokens=self._cached_tokens, at_stop_string=self._text.stopped
            )
        return text, OutputExtras.model_validate(extra) if extra else None

    def _detail(self, token: int, score: Logprobs | None) -> PositionLogprobs:
        ids = [token, *score.top_token_ids] if score else [token]
        return PositionLogprobs(
            token_ids=ids,
            token_bytes=[self._spelling[each] for each in ids],
            is_special=[each in self._spelling.special for each in ids],
            logprobs=[score.logprob, *score.top_logprobs] if score else [None],
        )
