"""The tokenizer's core. It keeps nothing about a request once it has passed it on."""

import math
from concurrent.futures import Future, ThreadPoolExecutor

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, Ready, Welcome
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode, Failed, Submit
from tokenbus_common.settings import ModelSource
from tokenbus_common.tracing import Span
from tokenbus_tokenizer.input_processor import InputProcessor

LARGE_CHARACTERS = 32768  # about 20 ms of encoding
SLOW_THREADS = 4  # for larger requests and for grammars, whose work releases the GIL


class Tokenizer(Core):
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._processor: InputProcessor | None = None
        self._slow_lane = ThreadPoolExecutor(SLOW_THREADS)
        self._in_slow_lane: list[Future[Outbox]] = []

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Encode() if _is_quick(message.request):
                return self._answer(message)
            case Encode():
                self._in_slow_lane.append(self._slow_lane.submit(self._answer, message))
            case Welcome():
                if not self._processor or self._processor.model != message.model:
                    files = ModelFiles.matching(message.model, self._source)
                    self._processor = InputProcessor(files, message.model, self._source.trust_remote_code)
                return [(HUB, Ready())]
        return []

    def tick(self, now: float) -> Outbox:
        done = [future for future in self._in_slow_lane if future.done()]
        for future in done:
            self._in_slow_lane.remove(future)
        return [outgoing for future in done for outgoing in future.result()]

    def poll_timeout(self) -> float:
        return 0.005 if self._in_slow_lane else math.inf

    def reset(self, now: float) -> None:
        while self._in_slow_lane:
            self._in_slow_lane.pop().cancel()

    def _answer(self, request: Encode) -> Outbox:
        assert self._processor
        route, span = request.route, Span("tokenize", request.route.traceparent)
        try:
            prepared = self._processor.process(request)
            return [(HUB if isinstance(prepared, Submit) else route.gateway, prepared)]
        except RequestError as error:
            return [(route.gateway, Failed(attempt=route.attempt, code=error.code, message=str(error)))]
        except Exception:  # a template is a program, and one request's must not end the process
            log.exception("encoding failed", request=route.request_id)
            return [(route.gateway, Failed(attempt=route.attempt, code="internal", message="the tokenizer failed"))]
        finally:
            span.end()


def _is_quick(request: InferenceRequest) -> bool:
    if request.sampling.structured_outputs or (request.chat and request.chat.tool_choice not in ("auto", "none")):
        return False
    return len(request.chat.model_dump_json() if request.chat else request.prompt or "") < LARGE_CHARACTERS
