"""Processes a request in the main loop if that is cheap, as it is for nearly all requests."""

import signal
from collections.abc import Callable
from typing import TypeVar

from tokenbus_common.protocol.output import DirectResult
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode, Submit
from tokenbus_tokenizer.input_processor import InputProcessor

T = TypeVar("T")
MAX_PROMPT_LENGTH = 32768  # in characters, or in tokens to detokenize: about 20 ms of work
MAX_CHEAP_BAD_WORDS = 32  # Each is encoded several times.
MAX_RENDER_CPU_SECONDS = 0.05
MAX_TOOLS_CPU_SECONDS = 0.1  # to encode a chat with tools, and to write its grammar


def process_if_cheap(processor: InputProcessor, message: Encode) -> Submit | DirectResult | None:
    """Returns None if the request belongs in the sandbox. Call it from the main thread."""
    request = message.request
    if isinstance(request.prompt, str):
        processor.check_num_chars(request.prompt, request)
    if not _looks_cheap(request):
        return None
    if request.chat is None:
        return processor.process(message, processor.render(request))
    # A template is a program, and a short chat may still make it run for long or write a long prompt.
    prompt = _call_with_cpu_limit(lambda: processor.render(request), MAX_RENDER_CPU_SECONDS)
    if prompt is None or len(prompt) >= MAX_PROMPT_LENGTH:
        return None
    if request.chat.tools:  # The references of a short schema may take seconds to expand.
        return _call_with_cpu_limit(lambda: processor.process(message, prompt), MAX_TOOLS_CPU_SECONDS)
    return processor.process(message, prompt)


def _looks_cheap(request: InferenceRequest) -> bool:
    structured = request.sampling.structured_outputs
    if structured and structured.grammar is not None:  # Converting GBNF may take time quadratic in its length.
        return False
    if len(request.sampling.bad_words) > MAX_CHEAP_BAD_WORDS:
        return False
    if request.chat:
        # A number can make one native operation in a template, such as `" " * n`, costly, and no signal stops that.
        has_plain_kwargs = all(
            isinstance(value, bool | str | None) for value in request.chat.chat_template_kwargs.values()
        )
        return has_plain_kwargs and len(request.chat.model_dump_json()) < MAX_PROMPT_LENGTH
    if isinstance(request.prompt, list) and request.task != "detokenize":
        return True  # Token ids are only checked.
    return len(request.prompt or "") + len(request.query or "") < MAX_PROMPT_LENGTH


class _CpuLimitReached(BaseException):
    """Not an Exception, so that the interrupted code does not catch it."""


def _call_with_cpu_limit(function: Callable[[], T], cpu_seconds: float) -> T | None:
    """Interrupts Python code that passes the limit, and then returns None."""
    is_running = True

    def interrupt(_number: int, _frame: object) -> None:
        if is_running:
            raise _CpuLimitReached

    signal.signal(signal.SIGVTALRM, interrupt)
    try:
        # The timer repeats, because Python drops an exception that is raised inside a finalizer.
        signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds, cpu_seconds)
        try:
            return function()
        finally:
            is_running = False
    except _CpuLimitReached:
        return None
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
