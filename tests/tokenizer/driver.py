"""Drives the tokenizer's core, or its InputProcessor alone, with no bus."""

import math

from tests.servers import until
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Cancel, Encode
from tokenbus_common.settings import ModelSettings, ModelSource, SharedSettings
from tokenbus_tokenizer.core import Tokenizer
from tokenbus_tokenizer.input_processor import InputProcessor

MESSAGES = [{"role": "user", "content": "Hello"}]


def load_model(model, **settings):
    files = ModelFiles(str(model), None)
    return files, read_model_info(files, "model", ModelSettings(**settings))


def encode_message(attempt=0, adapter=None, tenant="", **request):
    route = Route(request_id="", attempt=attempt, gateway="gateway", detokenizer="", tenant=tenant, weight=1)
    return Encode(route=route, request=InferenceRequest(**request), recovery_timeout=1, adapter=adapter)


def allowed_token_ids(matcher):
    return [token_id for token_id, bias in enumerate(matcher.compute_logit_bias()) if bias]


def follow_grammar(matcher):
    """Takes the highest allowed token until the grammar is satisfied, and returns the tokens."""
    token_ids = []
    while not matcher.is_accepting():
        token_ids.append(max(allowed_token_ids(matcher)))
        assert matcher.consume_token(token_ids[-1]), matcher.get_error()
    return token_ids


class ProcessorDriver:
    def __init__(self, files, model_info):
        self.files = files
        self.model_info = model_info
        self._processor = InputProcessor(files, model_info)

    @classmethod
    def for_model(cls, model, **settings):
        return cls(*load_model(model, **settings))

    def process(self, **request):
        message = encode_message(**request)
        return self._processor.process(message, self._processor.render(message.request))

    def render(self, **request):
        return self._processor.render(InferenceRequest(**request))

    def prompt_text(self, submit):
        return self.process(task="detokenize", prompt=submit.prompt_token_ids).text


class CoreDriver:
    def __init__(self, model, local_copy=None, **settings):
        _, model_info = load_model(model, **settings)
        self.core = Tokenizer(ModelSource(model=local_copy))
        self.core.receive("", Welcome(model=model_info, settings=SharedSettings()), 0)

    def send(self, attempt=0, **request):
        """Returns the messages that the core sends at once."""
        outbox = self.core.receive("gateway", encode_message(attempt, **request), 0)
        return [message for _, message in outbox]

    def wait(self, num_messages=1):
        """Ticks the core until it has sent at least `num_messages`, and returns them."""
        messages = []

        def has_enough():
            messages.extend(message for _, message in self.core.tick(0))
            return len(messages) >= num_messages

        until(has_enough)
        return messages

    def cancel(self, attempt):
        assert self.core.receive("gateway", Cancel(attempt=attempt), 0) == []

    def drain(self):
        """Ticks the core until it has no more work, and returns what it has sent."""
        messages = []

        def is_idle():
            messages.extend(message for _, message in self.core.tick(0))
            return self.core.poll_timeout() == math.inf

        until(is_idle)
        return messages

    def answer(self, **request):
        (message,) = self.send(**request) or self.wait()
        return message
