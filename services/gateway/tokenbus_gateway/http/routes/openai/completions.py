"""/v1/completions"""

from collections import Counter
from typing import Annotated

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.output import PositionLogprobs, TokenLogprob
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.validation import at_most
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import InferenceResponse
from tokenbus_gateway.http.routes.openai import unserved
from tokenbus_gateway.http.routes.openai.choices import ChoicesFormatter
from tokenbus_gateway.http.routes.openai.fields import MAX_CHOICES, ONE_OR_MANY, ChoicesBody, Prompts
from tokenbus_gateway.output import OutputChunk

UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class CompletionBody(ChoicesBody):
    unserved_fields = unserved.COMPLETIONS

    prompt: Annotated[Prompts, at_most(MAX_CHOICES), ONE_OR_MANY]
    add_special_tokens: bool = True
    best_of: int | None = None

    def to_requests(self) -> list[InferenceRequest]:
        """One request for each choice. The fields are validated already, so the requests are built unchecked."""
        if self.best_of not in (None, self.n):
            raise RequestError("best_of: only a value equal to n is supported")
        num_choices = len(self.prompt) * self.n
        if num_choices > MAX_CHOICES:
            raise RequestError(f"n: {len(self.prompt)} prompts times n is more than the limit of {MAX_CHOICES} choices")
        samplings = self.sampling_per_choice(
            structured_outputs=self.response_format.to_structured_outputs() or self.structured_outputs
        )
        requests = []
        for prompt in self.prompt:
            for sampling in samplings:
                request = InferenceRequest.model_construct(
                    model=self.model,
                    prompt=prompt,
                    add_special_tokens=self.add_special_tokens,
                    sampling=sampling,
                    choices=num_choices,
                )
                requests.append(request)
        return requests


class CompletionFormatter(ChoicesFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body)
        self._prompts = body.prompt
        self._text_offsets: Counter[int] = Counter()  # by choice: where its next token begins, in characters

    def choice_fields(self, choice: int, chunk: OutputChunk, *, streamed: bool) -> Json | None:
        if chunk.opening:
            return None
        echo = self._echo_text(choice, chunk.extra.echo) if chunk.extra.echo else ""
        if chunk.extra.prompt_logprobs:
            # What the tokenizer put ahead of the prompt is not in the echo, so the offsets begin below zero.
            num_prompt_chars = sum(_num_chars(position.token_bytes[0]) for position in chunk.extra.prompt_logprobs)
            self._text_offsets[choice] = min(0, len(echo) - num_prompt_chars)
        logprobs = None if self._body.logprobs is None else self._logprobs(choice, chunk)
        return {"text": echo + chunk.text, "logprobs": logprobs}

    def _echo_text(self, choice: int, decoded_prompt: str) -> str:
        """Tokenizers add start tokens and spaces, but a text prompt is to come back as it was given."""
        prompt = self._prompts[choice // self._body.n]
        if not isinstance(prompt, str):
            return decoded_prompt
        was_truncated = self._body.truncate_prompt_tokens is not None and not decoded_prompt.endswith(prompt)
        return decoded_prompt if was_truncated else prompt

    def _logprobs(self, choice: int, chunk: OutputChunk) -> Json:
        tokens = []
        token_logprobs = []
        top_logprobs = []
        text_offsets = []
        for position in chunk.extra.prompt_logprobs + chunk.extra.logprobs:
            chosen = position.chosen
            tokens.append(_token_text(chosen))
            token_logprobs.append(chosen.logprob)
            top_logprobs.append(_top_logprobs(position, chosen))
            text_offsets.append(max(0, self._text_offsets[choice]))
            self._text_offsets[choice] += _num_chars(chosen.bytes)
        return {
            "tokens": tokens,
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }


def _top_logprobs(position: PositionLogprobs, chosen: TokenLogprob) -> Json | None:
    if chosen.logprob is None:  # the first token of a prompt
        return None
    return {_token_text(token): token.logprob for token in (*position.top, chosen)}


def _num_chars(token_bytes: bytes) -> int:
    """A character that spans tokens counts for the token that has its first byte."""
    return len(token_bytes.translate(None, UTF8_CONTINUATION_BYTES))


def _token_text(token: TokenLogprob) -> str:
    """A partial character keeps its bytes as escapes, so that two such tokens are different keys in a map."""
    return token.bytes.decode(errors="backslashreplace")


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> InferenceResponse:
        return InferenceResponse(table, body.to_requests(), CompletionFormatter(body), stream=body.stream)
