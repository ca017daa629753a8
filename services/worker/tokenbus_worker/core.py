"""The worker's core: its life on the bus. It keeps its weights and its memory when it joins again."""

import math
from collections import deque

import torch

from tokenbus_common.bus.connection import LinkLostError
from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import Mail, Message
from tokenbus_common.protocol.control import HUB, Capacity, Meet, Ready, Welcome
from tokenbus_common.protocol.operator import CancelProfile, Profile
from tokenbus_common.protocol.steps import Step
from tokenbus_common.settings import ModelSource, RankSettings, WorkerSettings
from tokenbus_worker.devices import open_device
from tokenbus_worker.distributed import Ranks
from tokenbus_worker.profiler import Profiler
from tokenbus_worker.runner.embedding import Embedded
from tokenbus_worker.runner.in_flight import Flight
from tokenbus_worker.runner.model_runner import Runner
from tokenbus_worker.startup.load import Loaded, load

RANK_PATIENCE = 3  # member timeouts that a rank waits for another; the hub notices a loss well before
WATCH_SECONDS = 1.0  # a lone flight is watched that long and then waited for, so that a hung device counts as stuck


class Worker(Core):
    def __init__(self, source: ModelSource, settings: WorkerSettings, ranks: RankSettings) -> None:
        self._source, self._settings = source, settings
        self._device = open_device(settings)
        self._ranks = Ranks(ranks, self._device.collectives)
        self._profiler = Profiler(self._device.place)
        self._loaded: Loaded | None = None
        self._flights: deque[Flight | Embedded] = deque()
        self._next_step, self._launched = 0, 0.0

    @torch.inference_mode()
    def receive(self, sender: str, message: Message, now: float) -> Mail:
        try:
            match message:
                case Step():
                    with self._profiler.watching(message):
                        self._launch(message, now)
                case Welcome():
                    return [(HUB, self._load(message).offer)]
                case Meet():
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

    def tick(self, now: float) -> Mail:
        return [*self._land(now), *self._profiler.tick(now)]

    def patience(self) -> float:
        return 0 if self._flights else math.inf

    def reset(self, now: float) -> None:
        self._flights.clear()
        self._profiler.drop()
        self._next_step = 0
        if self._loaded and isinstance(self._loaded.runner, Runner):
            self._loaded.runner.clear(ranks_change=self._ranks.size > 1)
        self._ranks.part()

    def _land(self, now: float) -> Mail:
        if not self._flights:
            return []
        # With the next step queued behind it, waiting for this one leaves the device no gap.
        if len(self._flights) == 1 and not self._flights[0].done() and now - self._launched < WATCH_SECONDS:
            return []
        result = self._flights.popleft().land()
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

    def _meet(self, meet: Meet) -> Capacity:
        assert self._loaded
        self._ranks.meet(meet.meeting, RANK_PATIENCE * self._loaded.welcome.settings.member_timeout)
        if isinstance(self._loaded.runner, Runner):
            self._loaded.runner.capture(self._loaded.graph_sizes)
        return self._loaded.capacity

    def _launch(self, step: Step, now: float) -> None:
        assert self._loaded
        if step.number != self._next_step:
            raise LinkLostError(f"step {step.number} came where {self._next_step} was due")
        self._next_step, self._launched = step.number + 1, now
        try:
            self._flights.append(self._loaded.runner.launch(step))
        except torch.OutOfMemoryError:
            # The scheduler counts this step's blocks as written, so the whole pool must go: join again, smaller.
            least = self._loaded.welcome.model.max_input_tokens if self._loaded.welcome.model.embeds else 1
            tokens = max(least, min(self._loaded.capacity.batch_tokens, sum(step.counts)) // 2)
            self._loaded.capacity = self._loaded.capacity.model_copy(update={"batch_tokens": tokens})
            raise LinkLostError(f"out of memory in a step; from now on steps have {tokens} tokens at most") from None


def _shape_of(welcome: Welcome) -> tuple[object, ...]:
    """What the loaded weights and buffers depend on."""
    model, settings = welcome.model, welcome.settings
    return (
        (model.fingerprint, model.commit, model.weights, model.random_weights, model.max_total_tokens),
        (model.rope, [adapter.digest for adapter in model.adapters]),
        (settings.max_batch_size, settings.max_batch_tokens, settings.watermark_gamma, settings.watermark_delta),
    )
