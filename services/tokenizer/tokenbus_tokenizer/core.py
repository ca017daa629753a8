"""The tokenizer's core: takes each Encode through its stages, and keeps nothing about a request that it has passed on.

A request with images first waits in the ImageMeasurer. A cheap request is rendered and encoded at once, and a costly
one in the PromptPool. A request with a new grammar then waits in the GrammarValidator. All three run their work in
child processes, and a Cancel reaches them all.
"""

import math
from dataclasses import dataclass

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.model.opening import open_served_files
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, Ready, Welcome
from tokenbus_common.protocol.images import ImageBytes
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.scheduling import Cancel, Encode, Failed, Submit
from tokenbus_common.settings import ModelSource
from tokenbus_common.tracing import Span
from tokenbus_tokenizer.fast_path import process_if_cheap
from tokenbus_tokenizer.grammar_validator import GrammarValidator
from tokenbus_tokenizer.images.measurer import ImageMeasurer
from tokenbus_tokenizer.input_processor import InputProcessor, image_digests
from tokenbus_tokenizer.prompt_pool import Outcome, PromptPool

JOB_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class _OpenAttempt:
    gateway: str
    span: Span


class Tokenizer(Core):
    """Answers an Encode with a Submit to the scheduler, or with a DirectResult or Failed to the gateway."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._open_attempts: dict[int, _OpenAttempt] = {}
        self._model: ModelInfo | None = None
        self._images: ImageMeasurer | None = None  # for a model that sees
        # These three exist from the first Welcome on.
        self._processor: InputProcessor
        self._prompts: PromptPool
        self._grammars: GrammarValidator

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Encode():
                return self._start(message)
            case Cancel() if message.attempt in self._open_attempts:
                self._cancel(message.attempt)
            case ImageBytes() if self._images:
                self._images.receive(sender, message)
            case Welcome():
                model = message.model.model_copy(update={"adapters": []})  # Each Encode brings its own adapter.
                if model != self._model:
                    self._load_model(model)
                return [(HUB, Ready())]
        return []

    def tick(self, now: float) -> Outbox:
        outbox: Outbox = []
        if self._images and self._images.is_busy:
            outcomes, outbox = self._images.poll(now)
            for attempt, measured in outcomes.items():
                outbox += self._process(measured) if isinstance(measured, Encode) else self._finish(attempt, measured)
        if self._has_jobs():
            for attempt, processed in self._prompts.poll().items():
                outbox += self._validate_grammar(attempt, processed)
            for attempt, validated in self._grammars.poll().items():
                outbox += self._finish(attempt, validated)
        return outbox

    def poll_timeout(self) -> float:
        return JOB_POLL_SECONDS if self._has_jobs() or (self._images and self._images.is_busy) else math.inf

    def reset(self, now: float) -> None:
        for attempt in list(self._open_attempts):
            self._cancel(attempt)

    def close(self) -> None:
        """Ends the child processes. They also end by themselves when this process does."""
        if self._model:
            self._prompts.close()
            self._grammars.close()
            self._model = None
        if self._images:
            self._images.close()
            self._images = None

    def _load_model(self, model: ModelInfo) -> None:
        self.close()
        files = open_served_files(model, self._source)
        # The children start last: a tokenizer that cannot load is then reported once, and its remote code is cached.
        self._processor = InputProcessor(files, model, self._source.trust_remote_code)
        self._processor.template.log_traits()
        self._grammars = GrammarValidator(files, model)
        self._prompts = PromptPool(files, model, self._source.trust_remote_code)
        self._images = ImageMeasurer() if model.max_images else None
        self._model = model

    def _has_jobs(self) -> bool:
        return self._model is not None and (self._prompts.is_busy or self._grammars.is_busy)

    def _start(self, message: Encode) -> Outbox:
        route = message.route
        self._open_attempts[route.attempt] = _OpenAttempt(route.gateway, Span("tokenize", route.traceparent))
        digests = image_digests(message.request)
        if not digests:
            return self._process(message)
        if not self._images:
            return self._finish(route.attempt, RequestError("this model takes no images"))
        self._images.submit(message, digests)
        return []

    def _process(self, message: Encode) -> Outbox:
        route = message.route
        try:
            processed = process_if_cheap(self._processor, message)
            if processed is None:
                self._prompts.submit(message)
                return []
        except RequestError as error:
            return self._finish(route.attempt, error)
        except Exception:  # A template is a program, and its failure on one request must not end the process.
            log.exception("encoding failed", request=route.request_id)
            return self._finish(route.attempt, RequestError("the tokenizer failed", "internal"))
        return self._validate_grammar(route.attempt, processed)

    def _validate_grammar(self, attempt: int, outcome: Outcome) -> Outbox:
        if not isinstance(outcome, Submit):
            return self._finish(attempt, outcome)
        try:
            validated = self._grammars.validate(outcome)
        except RequestError as error:
            return self._finish(attempt, error)
        return self._finish(attempt, validated) if validated else []

    def _finish(self, attempt: int, outcome: Outcome) -> Outbox:
        open_attempt = self._open_attempts.pop(attempt)
        open_attempt.span.end()
        if isinstance(outcome, Submit):
            return [(HUB, outcome)]
        if isinstance(outcome, RequestError):
            return [(open_attempt.gateway, Failed(attempt=attempt, code=outcome.code, message=str(outcome)))]
        return [(open_attempt.gateway, outcome)]

    def _cancel(self, attempt: int) -> None:
        self._open_attempts.pop(attempt).span.end()
        self._prompts.cancel(attempt)
        self._grammars.cancel(attempt)
        if self._images:
            self._images.cancel(attempt)
