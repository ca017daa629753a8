"""The worker's core: its life on the bus. It keeps its weights and its memory when it joins again."""

import math
from collections import deque

import torch

from tokenbus_common.bus.connection import ConnectionLostError
from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, Capacity, InitProcessGroup, Ready, Welcome
from tokenbus_common.protocol.operator import CancelProfile, Profile
from tokenbus_common.protocol.steps import Step
from tokenbus_common.settings import ModelSource, RankSettings, WorkerSettings
from tokenbus_worker.devices import open_device
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.profiler import Profiler
from tokenbus_worker.runner.embedding import Embedded
from tokenbus_worker.runner.in_flight import InFlightStep
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.load import Loaded, load

RANK_PATIENCE = 3  # member timeouts that a rank waits for another; the hub notices a loss well before
WATCH_SECONDS = 1.0  # a lone flight is watched that long and then waited for, so that a hung device counts as stuck


class Worker(Core):
    def __init__(self, source: ModelSource, settings: WorkerSettings, ranks: RankSettings) -> None:
        self._source, self._settings = source, settings
        self._device = open_device(settings)
        self._ranks = ParallelGroup(ranks, self._device.collectives)
        self._profiler = Profiler(self._device.place)
        self._loaded: Loaded | None = None
        self._flights: deque[InFlightStep | Embedded] = deque()
        self._next_step, self._launched = 0, 0.0

    @torch.inference_mode()
    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        try:
            match message:
                case Step():
                    with self._profiler.watching(message):
                        self._launch(message, now)
                case Welcome():
                    return [(HUB, self._load(message).offer)]
                case InitProcessGroup():
                    return [(HUB, Ready(capacity=self._meet(message)))]
                case Profile() if self._loaded:
                    return self._profiler.begin(sender, message, self._loaded.welcome.settings, now)
                case CancelProfile():
                    return self._profiler.cancel(sender)
        except torch.OutOfMemoryError as error:
            raise FatalError(
                f"the model does not fit: {' '.join(str(error).split('. ')[:3])}. Lower --max-batch-tokens, "
                "--max-batch-size or --kv-cache-tokens, or raise --tensor-parallel"
            ) from None
        return []

    def tick(self, now: float) -> Outbox:
        return [*self._land(now), *self._profiler.tick(now)]

    def poll_timeout(self) -> float:
        return 0 if self._flights else math.inf

    def reset(self, now: float) -> None:
        self._flights.clear()
        self._profiler.drop()
        self._next_step = 0
        if self._loaded and isinstance(self._loaded.runner, ModelRunner):
            self._loaded.runner.clear(ranks_change=self._ranks.world_size > 1)
        self._ranks.destroy()

    def _land(self, now: float) -> Outbox:
        if not self._flights:
            return []
        # With the next step queued behind it, waiting for this one leaves the device no gap.
        if len(self._flights) == 1 and not self._flights[0].done() and now - self._launched < WATCH_SECONDS:
            return []
        result = self._flights.popleft().wait_result()
        return [(HUB, result)] if self._ranks.rank == 0 else []

    def _load(self, welcome: Welcome) -> Loaded:
        if self._loaded is None:
            self._loaded = load(welcome, self._source, self._settings, self._device, self._ranks)
        elif _shape_of(welcome) != _shape_of(self._loaded.welcome):
            raise FatalError(
                "the scheduler has come back with another model or other settings; start this worker again"
            )
        self._loaded.welcome = welcome
        return self._loaded

    def _meet(self, meet: InitProcessGroup) -> Capacity:
        assert self._loaded
        self._ranks.init(meet.rendezvous_id, RANK_PATIENCE * self._loaded.welcome.settings.member_timeout)
        if isinstance(self._loaded.runner, ModelRunner):
            self._loaded.runner.capture(self._loaded.graph_sizes)
        return self._loaded.capacity

    def _launch(self, step: Step, now: float) -> None:
        assert self._loaded
        if step.number != self._next_step:
            raise ConnectionLostError(f"step {step.number} came where {self._next_step} was due")
        self._next_step, self._launched = step.number + 1, now
        try:
            self._flights.append(self._loaded.runner.launch(step))
        except torch.OutOfMemoryError:
            # The scheduler counts this step's blocks as written, so the whole pool must go: join again, smaller.
            least = self._loaded.welcome.model.max_input_tokens if self._loaded.welcome.model.is_embedding_model else 1
            tokens = max(least, min(self._loaded.capacity.max_batch_tokens, sum(step.num_scheduled_tokens)) // 2)
            self._loaded.capacity = self._loaded.capacity.model_copy(update={"max_batch_tokens": tokens})
            raise ConnectionLostError(
                f"out of memory in a step; from now on steps have {tokens} tokens at most"
            ) from None


def _shape_of(welcome: Welcome) -> tuple[object, ...]:
    """What the loaded weights and buffers depend on."""
    model, settings = welcome.model, welcome.settings
    return (
        (model.fingerprint, model.commit, model.weights_digest, model.random_weights, model.max_total_tokens),
        (model.rope, [adapter.digest for adapter in model.adapters]),
        (settings.max_batch_size, settings.max_batch_tokens, settings.watermark_gamma, settings.watermark_delta),
    )
