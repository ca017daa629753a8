"""The response that completions and chat completions share: a list of choices, and the usage."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_gateway.http.response import ResponseFormatter, sse_event
from tokenbus_gateway.http.routes.openai.fields import ChoicesBody
from tokenbus_gateway.output import OutputChunk, Usage


class ChoicesFormatter(ResponseFormatter):
    id_prefix: ClassVar[str]
    # The value of "object" in a whole response, and in a chunk of a stream.
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody) -> None:
        self._body = body
        self._created = int(time.time())
        self._usage_by_choice: dict[int, Usage] = {}  # With continuous_usage_stats, also of unfinished choices.

    def choice_fields(self, choice: int, chunk: OutputChunk, *, streamed: bool) -> Json | None:
        """The fields of a choice that are particular to the route, or None if the chunk is not to be sent."""
        raise NotImplementedError

    def whole_body(self, outputs: list[OutputChunk]) -> Json:
        choices = [self._choice_entry(choice, output, streamed=False) for choice, output in enumerate(outputs)]
        return {**self._envelope(self.whole_object), "choices": choices, "usage": self._usage()}

    def chunk_events(self, choice: int, chunk: OutputChunk) -> Iterator[str]:
        reports_usage = self._body.stream_options.continuous_usage_stats
        if reports_usage:
            self._count_tokens(choice, chunk)
        if entry := self._choice_entry(choice, chunk, streamed=True):
            event = {**self._envelope(self.chunk_object), "choices": [entry]}
            if reports_usage:
                event["usage"] = self._usage()
            yield sse_event(event)

    def final_events(self, error: RequestError | None) -> Iterator[str]:
        if self._body.stream_options.include_usage and not error:
            yield sse_event({**self._envelope(self.chunk_object), "choices": [], "usage": self._usage()})
        yield from super().final_events(error)

    def _envelope(self, object_type: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.request_id}",
            "object": object_type,
            "created": self._created,
            "model": self.model_name,
        }

    def _choice_entry(self, choice: int, chunk: OutputChunk, *, streamed: bool) -> Json | None:
        if chunk.usage:
            self._usage_by_choice[choice] = chunk.usage
        fields = self.choice_fields(choice, chunk, streamed=streamed)
        if fields is None:
            return None
        entry = {"index": choice, **fields, "finish_reason": chunk.finish_reason}
        if self._body.return_token_ids:
            entry["token_ids"] = chunk.token_ids
        return entry

    def _count_tokens(self, choice: int, chunk: OutputChunk) -> None:
        """The number of cached tokens is known only at the end, when the choice's own usage replaces these counts."""
        so_far = self._usage_by_choice.get(choice) or Usage(chunk.num_prompt_tokens, 0, cached_tokens=0)
        self._usage_by_choice[choice] = replace(
            so_far,
            completion_tokens=so_far.completion_tokens + len(chunk.token_ids),
            reasoning_tokens=so_far.reasoning_tokens + bool(chunk.extra.reasoning),
        )

    def _usage(self) -> Json:
        # A prompt counts once, so only the first of its n choices adds to the prompt's counts.
        prompt_usages = [usage for choice, usage in self._usage_by_choice.items() if choice % self._body.n == 0]
        num_prompt_tokens = sum(usage.prompt_tokens for usage in prompt_usages)
        num_cached_tokens = sum(usage.cached_tokens for usage in prompt_usages)
        num_completion_tokens = sum(usage.completion_tokens for usage in self._usage_by_choice.values())
        num_reasoning_tokens = sum(usage.reasoning_tokens for usage in self._usage_by_choice.values())
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": num_prompt_tokens + num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": num_reasoning_tokens},
        }
