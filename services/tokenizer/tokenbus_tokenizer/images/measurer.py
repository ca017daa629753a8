"""Pulls each of a request's images from its gateway, and has the sandbox decode it for its size."""

import json
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.images import GetImage, ImageBytes
from tokenbus_common.protocol.scheduling import Encode
from tokenbus_tokenizer.images.measuring_job import load_measuring_job
from tokenbus_tokenizer.images.tags import image_name
from tokenbus_tokenizer.sandbox.client import Sandbox
from tokenbus_tokenizer.sandbox.job import JobResult, Limits
from tokenbus_tokenizer.sandbox.job_queue import JobQueue

Size = tuple[int, int]  # (width, height)

MAX_RUNNING_JOBS = 2
MAX_PULLS_PER_GATEWAY = 2  # that are on their way or being decoded, which bounds their memory
PULL_TIMEOUT_SECONDS = 30.0  # A gateway that is lost cancels nothing here.
MAX_KNOWN_SIZES = 16384  # so that a chat's next turn pulls nothing
JOB_LIMITS = Limits(cpu_seconds=20, memory_bytes=1536 << 20, stack_bytes=8 << 20)


@dataclass
class _Attempt:
    message: Encode
    digests: list[str]  # in the request's order
    sizes: dict[str, Size] = field(default_factory=dict)
    pulled_digest: str | None = None  # It has one image under way at a time, so requests take turns.
    pull_deadline: float | None = None  # None once the bytes have come.

    @property
    def pulled_name(self) -> str:
        assert self.pulled_digest
        return image_name(self.pulled_digest, self.digests)


class ImageMeasurer:
    """After `submit`, an attempt's outcome comes from `poll`: its Encode with `image_sizes`, or an error."""

    def __init__(self) -> None:
        self._sandbox = Sandbox(load_measuring_job)
        self._sandbox.warm_up()
        self._jobs: JobQueue[int] = JobQueue(self._sandbox, MAX_RUNNING_JOBS)
        self._attempts: dict[int, _Attempt] = {}  # in the order of their turns
        self._known_sizes: OrderedDict[str, Size] = OrderedDict()
        self._outcomes: dict[int, Encode | RequestError] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._attempts or self._outcomes) or self._jobs.is_busy

    def submit(self, message: Encode, digests: list[str]) -> None:
        self._attempts[message.route.attempt] = _Attempt(message, digests)

    def cancel(self, attempt_id: int) -> None:
        self._attempts.pop(attempt_id, None)
        self._outcomes.pop(attempt_id, None)
        self._jobs.cancel(attempt_id)

    def receive(self, gateway: str, image: ImageBytes) -> None:
        for attempt_id, attempt in list(self._attempts.items()):
            route = attempt.message.route
            is_its_image = route.gateway == gateway and attempt.pulled_digest == image.digest
            if not is_its_image or attempt.pull_deadline is None:
                continue
            # An answer with no bytes may be for an earlier request. If it is for this one, a Cancel follows.
            if image.data is not None:
                attempt.pull_deadline = None
                self._jobs.submit(attempt_id, image.data, JOB_LIMITS, route.queue_name, route.weight or 1)

    def poll(self, now: float) -> tuple[dict[int, Encode | RequestError], Outbox]:
        """The attempts that are done, and the requests for further images."""
        for attempt_id, result in self._jobs.poll().items():
            self._take_result(attempt_id, result)
        self._end_unanswered(now)
        outbox = self._pull_next(now)
        outcomes = self._outcomes
        self._outcomes = {}
        return outcomes, outbox

    def close(self) -> None:
        self._sandbox.close()

    def _take_result(self, attempt_id: int, result: JobResult) -> None:
        attempt = self._attempts.pop(attempt_id)
        assert attempt.pulled_digest
        if not result.succeeded:
            self._outcomes[attempt_id] = result.error(f"{attempt.pulled_name}: decoding it")
            return
        match json.loads(result.output):
            case [width, height]:
                attempt.sizes[attempt.pulled_digest] = (width, height)
                self._known_sizes[attempt.pulled_digest] = (width, height)
                if len(self._known_sizes) > MAX_KNOWN_SIZES:
                    self._known_sizes.popitem(last=False)
                attempt.pulled_digest = None
                self._attempts[attempt_id] = attempt  # It goes to the end of the order of turns.
            case cause:
                self._outcomes[attempt_id] = RequestError(f"{attempt.pulled_name}: it {cause}")

    def _end_unanswered(self, now: float) -> None:
        overdue = [each for each in self._attempts.values() if each.pull_deadline and now > each.pull_deadline]
        silent_gateways = {attempt.message.route.gateway for attempt in overdue}
        for attempt_id, attempt in list(self._attempts.items()):
            if attempt.message.route.gateway in silent_gateways:
                self.cancel(attempt_id)
                self._outcomes[attempt_id] = RequestError("the gateway did not send an image", "unavailable")

    def _pull_next(self, now: float) -> Outbox:
        outbox: Outbox = []
        num_pulls = Counter(each.message.route.gateway for each in self._attempts.values() if each.pulled_digest)
        for attempt_id, attempt in list(self._attempts.items()):
            if attempt.pulled_digest:
                continue
            gateway = attempt.message.route.gateway
            digest = self._next_unknown(attempt)
            if digest is None:
                del self._attempts[attempt_id]
                self._outcomes[attempt_id] = attempt.message.model_copy(update={"image_sizes": attempt.sizes})
            elif num_pulls[gateway] < MAX_PULLS_PER_GATEWAY:
                num_pulls[gateway] += 1
                attempt.pulled_digest = digest
                attempt.pull_deadline = now + PULL_TIMEOUT_SECONDS
                outbox.append((gateway, GetImage(digest=digest)))
        return outbox

    def _next_unknown(self, attempt: _Attempt) -> str | None:
        for digest in attempt.digests:
            if digest in attempt.sizes:
                continue
            if digest not in self._known_sizes:
                return digest
            self._known_sizes.move_to_end(digest)
            attempt.sizes[digest] = self._known_sizes[digest]
        return None
