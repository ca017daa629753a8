"""Renders and encodes, in the sandbox, the requests that are too costly for the tokenizer's main loop."""

from functools import partial

from tokenbus_common.errors import RequestError
from tokenbus_common.fairness import leaves_room_for_others
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.codec import InvalidAttemptError, decode, encode
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.output import DirectResult
from tokenbus_common.protocol.scheduling import Encode, Failed, Submit
from tokenbus_tokenizer.prompt_job import load_prompt_job
from tokenbus_tokenizer.sandbox.client import Sandbox
from tokenbus_tokenizer.sandbox.job import JobResult, Limits
from tokenbus_tokenizer.sandbox.job_queue import JobQueue

Outcome = Submit | DirectResult | RequestError
MIB = 1 << 20

# A request above this size takes seconds and hundreds of megabytes. Such requests run one at a time, in a queue of
# their own, so that the others do not wait for them.
HUGE_REQUEST_BYTES = MIB
MAX_RUNNING_LARGE = 2
MAX_LARGE_QUEUE_BYTES = 128 * MIB
MAX_HUGE_QUEUE_BYTES = 64 * MIB

# A job's limits grow with its request. Encoding takes about 0.8 s and 140 MiB for each MiB of text.
BASE_CPU_SECONDS = 2.0
CPU_SECONDS_PER_MIB = 4.0
BASE_MEMORY_BYTES = 256 * MIB
MEMORY_BYTES_PER_MIB = 320 * MIB
STACK_BYTES = 8 * MIB

# The fork server holds a second copy of the tokenizer, which takes seconds to load. It is started ahead of the first
# job only if the context is long enough for large prompts to be ordinary.
LONG_CONTEXT_TOKENS = 16384


class PromptPool:
    def __init__(self, files: ModelFiles, model: ModelInfo, trust_remote_code: bool) -> None:
        self._sandbox = Sandbox(partial(load_prompt_job, files, model, trust_remote_code))
        self._large_queue: JobQueue[int] = JobQueue(self._sandbox, MAX_RUNNING_LARGE)
        self._huge_queue: JobQueue[int] = JobQueue(self._sandbox, max_running=1)
        if model.max_total_tokens >= LONG_CONTEXT_TOKENS:
            self._sandbox.warm_up()

    @property
    def is_busy(self) -> bool:
        return self._large_queue.is_busy or self._huge_queue.is_busy

    def submit(self, message: Encode) -> None:
        """Raises RequestError if the request's queue is full."""
        packed = encode(message)
        is_huge = len(packed) > HUGE_REQUEST_BYTES
        queue = self._huge_queue if is_huge else self._large_queue
        max_bytes = MAX_HUGE_QUEUE_BYTES if is_huge else MAX_LARGE_QUEUE_BYTES
        if queue.num_bytes + len(packed) > max_bytes:
            raise RequestError(
                f"the prompts that wait to be tokenized are at the limit of {max_bytes} bytes", "overloaded"
            )
        route = message.route
        tenant = route.queue_name
        must_leave_room = tenant and not message.request.output
        num_free_bytes = max_bytes - queue.num_bytes
        if must_leave_room and not leaves_room_for_others(queue.num_bytes_of(tenant), len(packed), num_free_bytes):
            raise RequestError("the rest of the tokenizer's queue is kept for other tenants", "overloaded")
        queue.submit(route.attempt, packed, _limits_for(len(packed)), tenant, route.weight or 1)

    def cancel(self, attempt: int) -> None:
        self._large_queue.cancel(attempt)
        self._huge_queue.cancel(attempt)

    def poll(self) -> dict[int, Outcome]:
        """The outcome of each attempt whose job has ended."""
        results = self._large_queue.poll() | self._huge_queue.poll()
        return {attempt: _outcome_of(result) for attempt, result in results.items()}

    def close(self) -> None:
        self._sandbox.close()


def _limits_for(num_bytes: int) -> Limits:
    num_mib = num_bytes / MIB
    return Limits(
        cpu_seconds=BASE_CPU_SECONDS + CPU_SECONDS_PER_MIB * num_mib,
        memory_bytes=BASE_MEMORY_BYTES + int(MEMORY_BYTES_PER_MIB * num_mib),
        stack_bytes=STACK_BYTES,
    )


def _outcome_of(result: JobResult) -> Outcome:
    if not result.succeeded:
        return result.error("rendering and tokenizing the prompt")
    try:
        message = decode(result.output)
    except InvalidAttemptError as error:
        return error.to_request_error()
    if isinstance(message, Failed):
        return RequestError(message.message, message.code)
    assert isinstance(message, Submit | DirectResult)
    return message
