"""One attempt's reply: from each token to its text, and to what else the request has asked for."""

from tokenbus_common.protocol.output import End, Extra, Open, TokenDetail
from tokenbus_common.protocol.records import Score
from tokenbus_common.protocol.request import FinishReason
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.tracing import Span
from tokenbus_detokenizer.incremental_decoder import Text
from tokenbus_detokenizer.output_parser import THINK_MARKERS, Splitter
from tokenbus_detokenizer.token_bytes import Spelling


class Reply:
    def __init__(self, spelling: Spelling, opening: Open) -> None:
        self.gateway, self.span = opening.route.gateway, Span("detokenize", opening.route.traceparent)
        self.end: End | None = None
        self._spelling, self._cached_tokens, reading = spelling, opening.cached_tokens, opening.reading
        self._echo = opening if opening.echo else None
        self._splitter = Splitter(reading) if reading.reasoning != "off" or reading.tool_format else None
        markers = [*THINK_MARKERS] if reading.reasoning != "off" else []
        markers += TOOL_FORMATS[reading.tool_format].markers if reading.tool_format else ()
        self._text = Text(spelling, opening.sampling, opening.output, markers, reading.new_text)
        if self._splitter:
            self._splitter.add(self._text.replayed)

    def add(self, token: int, reason: FinishReason | None, score: Score | None) -> tuple[str, Extra | None]:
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
            spelled = b"".join(map(self._spelling.__getitem__, echo.echo))
            extra["echo"] = spelled.removeprefix(self._spelling.prefix).decode(errors="replace")
            if score:
                extra["prompt_logprobs"] = list(map(self._detail, echo.echo, [None, *echo.prompt_scores]))
        if reason:
            self.end = End(reason=reason, cached_tokens=self._cached_tokens, at_stop_string=self._text.stopped)
        return text, Extra.model_validate(extra) if extra else None

    def _detail(self, token: int, score: Score | None) -> TokenDetail:
        ids = [token, *score.top_tokens] if score else [token]
        return TokenDetail(
            ids=ids,
            spellings=[self._spelling[each] for each in ids],
            specials=[each in self._spelling.special for each in ids],
            logprobs=[score.logprob, *score.top_logprobs] if score else [None],
        )
