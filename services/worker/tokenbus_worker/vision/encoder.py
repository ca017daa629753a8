"""Answering EncodeImage: the bytes come from the gateway, a thread scales the picture, and the tower runs in slices."""

import itertools
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from tokenbus_common.errors import MAX_CAUSE_CHARS
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.images import EncodeImage, GetImage, ImageBytes, ImageEncoded, ImageUpdate
from tokenbus_worker.vision.slices import SlicedCall

if TYPE_CHECKING:
    from tokenbus_worker.vision.tower import Inputs, VisionTower

MAX_PULLED_IMAGES = 2  # one in the tower, and the next
POLL_SECONDS = 0.002
STEP_TIME_RATIO = 0.5  # While there are steps, they get this much time for each second of a slice.


@dataclass(eq=False)
class _Job:
    order: EncodeImage
    is_pulled: bool = False
    inputs: "Future[Inputs] | None" = None
    call: SlicedCall | None = None


class ImageEncoder:
    """`outputs` are by the scheduler's id, and stay until it drops them."""

    def __init__(self, tower: "VisionTower") -> None:
        self.tower = tower
        self.outputs: dict[int, Tensor] = {}
        self._jobs: dict[int, _Job] = {}  # in the order of their arrival
        self._thread = ThreadPoolExecutor(1, "preprocess")
        self._next_slice_time = 0.0

    def update(self, update: ImageUpdate) -> None:
        for image_id in update.dropped_ids:
            self.outputs.pop(image_id, None)
            job = self._jobs.pop(image_id, None)
            if job and job.inputs:
                job.inputs.cancel()
        self._jobs |= {order.id: _Job(order) for order in update.new_images}

    def receive(self, image: ImageBytes) -> None:
        """An answer with no bytes is for a request that has ended, whose order the scheduler drops."""
        for job in self._jobs.values():
            if image.data is not None and job.is_pulled and not job.inputs and job.order.digest == image.digest:
                job.inputs = self._thread.submit(self._preprocess, image.data)

    def tick(self, has_steps: bool) -> Outbox:
        first_jobs = list(itertools.islice(self._jobs.values(), MAX_PULLED_IMAGES))
        unpulled = [job for job in first_jobs if not job.is_pulled]
        for each in unpulled:
            each.is_pulled = True
        if unpulled:
            return [(each.order.gateway, GetImage(digest=each.order.digest)) for each in unpulled]
        job = self._runnable_job()
        if job is None or (has_steps and time.monotonic() < self._next_slice_time):
            return []
        start_time = time.monotonic()
        answer = self._run_slice(job)
        end_time = time.monotonic()
        self._next_slice_time = end_time + STEP_TIME_RATIO * (end_time - start_time)
        if answer is None:
            return []
        del self._jobs[job.order.id]
        return [(HUB, answer)]

    def poll_timeout(self) -> float:
        if not self._jobs:
            return math.inf
        return 0 if self._runnable_job() else POLL_SECONDS

    def clear(self) -> None:
        self.update(ImageUpdate(dropped_ids=[*self.outputs, *self._jobs], new_images=[]))

    def _runnable_job(self) -> _Job | None:
        """The one that has begun, so that only one holds activations, or else the first that can."""
        jobs = [
            job for job in itertools.islice(self._jobs.values(), MAX_PULLED_IMAGES) if job.inputs and job.inputs.done()
        ]
        return max(jobs, key=lambda job: job.call is not None, default=None)

    def _preprocess(self, data: bytes) -> "Inputs":
        from tokenbus_common.images.reading import read_image  # Only a worker with a tower needs Pillow.

        return self.tower.preprocess(read_image(data))

    def _run_slice(self, job: _Job) -> ImageEncoded | None:
        assert job.inputs
        order = job.order
        try:
            job.call = job.call or SlicedCall(partial(self.tower.encode, job.inputs.result()), self.tower.slicer)
            output = job.call.run_slice()
        except Exception as error:  # No image may end the worker, not even one that does not fit in its memory.
            log.exception("encoding an image failed")
            return ImageEncoded(id=order.id, failure=str(error).partition("\n")[0][:MAX_CAUSE_CHARS] or repr(error))
        if output is None:
            return None
        if len(output) != order.num_tokens:
            return ImageEncoded(id=order.id, failure=f"it gave {len(output)} tokens, and not {order.num_tokens}")
        log.debug("encoded an image", tokens=order.num_tokens)
        self.outputs[order.id] = output
        return ImageEncoded(id=order.id)
