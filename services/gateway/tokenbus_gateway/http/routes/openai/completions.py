"""/v1/completions"""

from collections import Counter
from itertools import accumulate

from fastapi import FastAPI

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.output import PositionLogprobs, TokenLogprob
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.response import Json, Reply
from tokenbus_gateway.http.routes.openai.choices import MAX_CHOICES, Body, ChoicesFormat, Prompts
from tokenbus_gateway.http.routes.openai.models import check_model
from tokenbus_gateway.output import OutputChunk


class CompletionBody(Body):
    prompt: Prompts
    add_special_tokens: bool = True
    best_of: int | None = None


class CompletionFormat(ChoicesFormat):
    prefix = "cmpl"
    objects = "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, table: RequestTable) -> None:
        super().__init__(body, table)
        self._prompts = body.prompt
        self._offsets: Counter[int] = Counter()  # by choice

    def content(self, choice: int, piece: OutputChunk, streamed: bool) -> Json | None:
        if piece.opening:
            return None
        echo, prompt = piece.extra.echo, self._prompts[choice // self.body.n]
        # Tokenizers add start tokens and spaces, and a text is to come back as it was given.
        if echo and isinstance(prompt, str) and (echo.endswith(prompt) or not self.body.truncate_prompt_tokens):
            echo = prompt
        if piece.extra.prompt_logprobs:
            self._offsets[choice] = min(0, len(echo) - sum(map(_length, piece.extra.prompt_logprobs)))
        logprobs = None if self.body.logprobs is None else self._logprobs(choice, piece)
        return {"text": echo + piece.text, "logprobs": logprobs}

    def _logprobs(self, choice: int, piece: OutputChunk) -> Json:
        details = piece.extra.prompt_logprobs + piece.extra.logprobs
        chosen = [detail.chosen for detail in details]
        *offsets, self._offsets[choice] = accumulate(map(_length, details), initial=self._offsets[choice])
        return {
            "tokens": list(map(_name, chosen)),
            "token_logprobs": [token.logprob for token in chosen],
            "top_logprobs": [
                None if token.logprob is None else {_name(each): each.logprob for each in (*detail.top, token)}
                for token, detail in zip(chosen, details, strict=True)
            ],
            "text_offset": [max(0, offset) for offset in offsets],
        }


def _length(detail: PositionLogprobs) -> int:
    """A character counts where its first byte is."""
    return sum(byte & 0xC0 != 0x80 for byte in detail.chosen.bytes)


def _name(token: TokenLogprob) -> str:
    """Parts of characters keep their bytes, so that two of them are not one key."""
    return token.bytes.decode(errors="backslashreplace")


def add_routes(app: FastAPI, table: RequestTable) -> None:
    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Reply:
        check_model(table, body.model)
        if body.best_of not in (None, body.n):
            raise RequestError("best_of: only a value equal to n is supported")
        if (choices := len(body.prompt) * body.n) > MAX_CHOICES:
            raise RequestError(f"{len(body.prompt)} prompts times n is more than the limit of {MAX_CHOICES} choices")
        asks = [
            InferenceRequest.model_construct(
                model=body.model,
                prompt=prompt,
                add_special_tokens=body.add_special_tokens,
                sampling=sampling,
                choices=choices,
            )
            for prompt in body.prompt
            for sampling in body.samplings()
        ]
        return Reply(table, asks, CompletionFormat(body, table), body.stream)
