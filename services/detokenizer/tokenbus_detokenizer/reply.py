"""One attempt's reply: for each token its text, and any reasoning, tool calls, logprobs and echo."""

from tokenbus_common.protocol.output import OutputEnd, OutputExtras, PositionLogprobs, StartOutput
from tokenbus_common.protocol.records import Logprobs
from tokenbus_common.protocol.request import FinishReason
from tokenbus_common.text.output_parser import OutputParser
from tokenbus_common.tracing import Span
from tokenbus_detokenizer.incremental_decoder import IncrementalDecoder
from tokenbus_detokenizer.token_bytes import TokenBytes


class Reply:
    """Replays the tokens that earlier attempts delivered, and then takes the new tokens one by one."""

    def __init__(self, token_bytes: TokenBytes, start: StartOutput) -> None:
        self.gateway = start.route.gateway
        self.span = Span("detokenize", start.route.traceparent)
        self.end: OutputEnd | None = None
        self._token_bytes = token_bytes
        self._num_cached_tokens = start.num_cached_tokens
        self._echo_token_ids = start.echo_token_ids
        self._prompt_logprobs = start.prompt_logprobs

        config = start.parser_config
        self._parser = OutputParser(config) if config.reasoning or config.tool_format else None
        markers = self._parser.markers if self._parser else ()
        self._decoder = IncrementalDecoder(
            token_bytes, start.sampling, start.output_token_ids, markers, config.strip_prefix_space
        )
        if self._parser:
            self._parser.add(self._decoder.delivered_text)

    def add(
        self, token_id: int, finish_reason: FinishReason | None, logprobs: Logprobs | None
    ) -> tuple[str, OutputExtras | None]:
        """Returns the content and the extras that this token releases. Sets `end` if the token is the last."""
        # A stop token is counted, but has no text.
        text = "" if finish_reason == "stop" else self._decoder.add(token_id)
        if self._decoder.stop_string:
            finish_reason = "stop"
        if finish_reason:
            text += self._decoder.flush()

        extras: dict[str, object] = {}
        if logprobs:
            extras["logprobs"] = [self._position_logprobs(token_id, logprobs)]
        if self._parser:
            # After a call's name, a stop string may well be the call's closing marker.
            stopped_before_calls = self._decoder.stop_string is not None and self._parser.num_calls == 0
            was_cut = finish_reason == "length" or stopped_before_calls
            delta = self._parser.add(text, is_final=finish_reason is not None, was_cut=was_cut)
            text = delta.content
            if delta.reasoning or delta.calls:
                extras["reasoning"] = delta.reasoning
                extras["calls"] = delta.calls
            stopped_after_calls = finish_reason == "stop" and self._parser.has_whole_calls
            if self._parser.is_done or stopped_after_calls:
                finish_reason = "tool_calls"
        if self._echo_token_ids:
            extras |= self._take_echo(with_logprobs=logprobs is not None)

        if finish_reason:
            self.end = OutputEnd(
                finish_reason=finish_reason,
                num_cached_tokens=self._num_cached_tokens,
                stop_string=self._decoder.stop_string,
            )
        return text, OutputExtras.model_validate(extras) if extras else None

    def _take_echo(self, with_logprobs: bool) -> dict[str, object]:
        """The extras that return the prompt. They go out once, with the first token."""
        prompt_bytes = b"".join(self._token_bytes[token_id] for token_id in self._echo_token_ids)
        prompt_bytes = prompt_bytes.removeprefix(self._token_bytes.prefix)
        extras: dict[str, object] = {"echo": prompt_bytes.decode(errors="replace")}
        if with_logprobs:
            logprobs = [None, *self._prompt_logprobs]  # Nothing predicts the first token.
            extras["prompt_logprobs"] = list(map(self._position_logprobs, self._echo_token_ids, logprobs))
        self._echo_token_ids = []
        self._prompt_logprobs = []
        return extras

    def _position_logprobs(self, chosen_id: int, logprobs: Logprobs | None) -> PositionLogprobs:
        token_ids = [chosen_id, *logprobs.top_token_ids] if logprobs else [chosen_id]
        return PositionLogprobs(
            token_ids=token_ids,
            token_bytes=[self._token_bytes[token_id] for token_id in token_ids],
            is_special=[token_id in self._token_bytes.special for token_id in token_ids],
            logprobs=[logprobs.logprob, *logprobs.top_logprobs] if logprobs else [None],
        )
