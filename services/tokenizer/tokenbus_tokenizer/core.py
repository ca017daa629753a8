"""The tokenizer's core. It keeps nothing about a request once it has passed it on."""

import math
from concurrent.futures import Future, ThreadPoolExecutor

from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.messages import HUB, Encode, Failed, Mail, Message, Ready, Submit, Welcome
from tokenbus_common.model_files import ModelCard, ModelFiles
from tokenbus_common.request import Ask
from tokenbus_common.settings import ModelSource
from tokenbus_common.shell import Core
from tokenbus_tokenizer.checks import check, prompt_limit
from tokenbus_tokenizer.encoder import Encoder

LARGE_CHARACTERS = 32768  # about 20 ms of encoding; larger requests take a lane of their own


class Tokenizer(Core):
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._model: ModelCard | None = None
        self._encoder: Encoder
        self._slow_lane = ThreadPoolExecutor(1)
        self._in_slow_lane: list[Future[Mail]] = []

    def receive(self, sender: str, message: Message, now: float) -> Mail:
        match message:
            case Encode() if _characters(message.ask) < LARGE_CHARACTERS:
                return self._answer(message)
            case Encode():
                self._in_slow_lane.append(self._slow_lane.submit(self._answer, message))
            case Welcome():
                if message.model != self._model:
                    self._encoder, self._model = (
                        Encoder(ModelFiles.matching(message.model, self._source)),
                        message.model,
                    )
                return [(HUB, Ready())]
        return []

    def tick(self, now: float) -> Mail:
        return self._in_slow_lane.pop(0).result() if self._in_slow_lane and self._in_slow_lane[0].done() else []

    def patience(self) -> float:
        return 0.005 if self._in_slow_lane else math.inf

    def reset(self, now: float) -> None:
        while self._in_slow_lane:
            self._in_slow_lane.pop().cancel()

    def _answer(self, request: Encode) -> Mail:
        route = request.route
        try:
            return [(HUB, self._submission(request))]
        except RequestError as error:
            return [(route.gateway, Failed(attempt=route.attempt, code=error.code, message=str(error)))]
        except Exception:  # a template is a program, and one request's must not end the process
            log.exception("encoding failed", request=route.request)
            return [(route.gateway, Failed(attempt=route.attempt, code="internal", message="the tokenizer failed"))]

    def _submission(self, request: Encode) -> Submit:
        ask, model = request.ask, self._model
        assert model
        prompt = self._encoder.render(ask.messages) if ask.messages else ask.prompt or []
        if isinstance(prompt, str):
            if len(prompt) > model.max_input_tokens * self._encoder.longest_token:
                raise RequestError(f"the prompt has {len(prompt)} characters; {prompt_limit(model)}")
            prompt = self._encoder.encode(prompt, templated=bool(ask.messages))
        ends = [] if ask.sampling.ignore_eos else [*model.end_tokens, *self._encoder.end_tokens]
        stops = sorted({*ask.sampling.stop_token_ids, *(token for token in ends if token < model.vocabulary)})
        submit = Submit(
            route=request.route,
            prompt=prompt,
            output=ask.output,
            sampling=ask.sampling,
            stop_tokens=stops,
            patience=request.patience,
        )
        check(submit, model)
        return submit


def _characters(ask: Ask) -> int:
    if ask.messages:  # a template's own work grows with the number of messages
        return sum(64 + len(message.model_dump_json()) for message in ask.messages)
    return len(ask.prompt) if isinstance(ask.prompt, str) else 0
