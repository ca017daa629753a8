"""The worker's core: the messages of a worker on the bus. The weights and the KV cache survive a lost connection."""

import math
import time
from collections import deque

import torch

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BlamelessRejoinError, ConnectionLostError
from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import NoRoomError
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, NO_LIMIT, Capacity, InitProcessGroup, Ready, RegisterRank, Welcome
from tokenbus_common.protocol.images import ImageBytes
from tokenbus_common.protocol.operator import CancelProfile, Profile
from tokenbus_common.protocol.steps import LoadAdapter, Step
from tokenbus_common.settings import ModelSource, RankSettings, WorkerSettings
from tokenbus_worker.adapter_loader import AdapterLoader
from tokenbus_worker.devices import open_device
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.devices.interface import Download
from tokenbus_worker.distributed import ParallelGroup, group_name
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.transfers import KvTransfers
from tokenbus_worker.multi_step import MultiStep
from tokenbus_worker.profiler import Profiler
from tokenbus_worker.runner.embedding.runner import FinishedStep
from tokenbus_worker.runner.in_flight import InFlightStep
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.limits import BatchLimits, clamp_graph_sizes
from tokenbus_worker.startup.load import LoadedModel, load_model
from tokenbus_worker.startup.rejoin import adopt_welcome
from tokenbus_worker.vision.encoder import ImageEncoder

# A rank waits for another for this many member timeouts, so the hub notices a lost rank well before a collective fails.
COLLECTIVE_TIMEOUT_FACTOR = 3
# A lone step is polled for this long. Then the worker blocks on the step, so that the watchdog sees a hung device.
MAX_POLL_SECONDS = 1.0
# Below this share of --max-batch-tokens, a step's size is not what makes it run out of memory.
MIN_TOKEN_BUDGET_SHARE = 1 / 16


class Worker(Core):
    """Answers `Welcome` with `RegisterRank`, `InitProcessGroup` with `Ready`, and a `Step` with a `StepResult`."""

    def __init__(
        self,
        source: ModelSource,
        settings: WorkerSettings,
        rank_settings: RankSettings,
        inherited_fields: frozenset[str] = frozenset(),
        bus: BusAddress | None = None,
    ) -> None:
        device = open_device(settings, group_name(rank_settings))
        self._parallel_group = ParallelGroup(rank_settings, device.collectives, settings.deterministic)
        self._context = WorkerContext(source, settings, device, self._parallel_group, inherited_fields)
        self._profiler = Profiler(device.place)
        self._adapter_loader = AdapterLoader(source)
        self._bus = bus
        self._loaded: LoadedModel | None = None
        self._transfers: KvTransfers | None = None  # for a model with a KV cache
        self._queued: deque[Step] = deque()  # received, and not yet launched
        self._in_flight: deque[InFlightStep | FinishedStep | Download] = deque()  # a Download for a step with no batch
        self._multi_step: MultiStep | None = None
        self._next_step_number = 0
        self._last_launch_time = 0.0
        self._initial_batch_tokens = NO_LIMIT  # for the next time that this worker joins

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        if isinstance(message, Step):
            self._queue_step(message)
            return []
        return self._on_control_message(sender, message, now)

    def tick(self, now: float) -> Outbox:
        # A slice comes before the steps, or it would hold their result up.
        outbox = self._image_encoder.tick(self._has_steps()) if self._image_encoder else []
        outbox += self._run_steps(now)
        num_unlaunched_steps = len(self._queued) + (self._multi_step is not None)
        outbox += self._adapter_loader.tick(num_launched_steps=self._next_step_number - num_unlaunched_steps)
        if self._transfers:
            outbox += self._transfers.tick()
        return outbox + self._profiler.tick(now)

    def poll_timeout(self) -> float:
        if self._has_steps():
            return 0
        background_work = (self._adapter_loader, self._transfers, self._image_encoder)
        return min(work.poll_timeout() for work in background_work if work)

    def reset(self, now: float) -> None:
        self._queued.clear()
        self._in_flight.clear()
        self._multi_step = None
        self._profiler.discard()
        self._adapter_loader.discard()
        if self._image_encoder:
            self._image_encoder.clear()
        self._next_step_number = 0
        if self._loaded and isinstance(self._loaded.runner, ModelRunner):
            assert self._transfers
            sequences = self._loaded.runner.slot_table.sequences.values()
            self._transfers.reset(blocks_in_use=[sequence.initial_blocks for sequence in sequences])
            self._loaded.runner.clear_sequences()
            if self._parallel_group.world_size > 1:
                self._loaded.runner.clear_graphs()  # the graphs hold the collectives of the old process group
        self._parallel_group.destroy()

    def shut_down(self, deadline: float) -> None:
        if not self._transfers:
            return
        # The last steps have no batch, and bring the hashes of the last blocks that are to go to disk.
        while self._in_flight and isinstance(self._in_flight[0], Download) and time.monotonic() < deadline:
            self._collect_result(time.monotonic())
        self._transfers.close(timeout=deadline - time.monotonic())

    @property
    def _image_encoder(self) -> ImageEncoder | None:
        return self._loaded.image_encoder if self._loaded else None

    def _has_steps(self) -> bool:
        return bool(self._queued or self._in_flight or self._multi_step)

    @torch.inference_mode()
    def _on_control_message(self, sender: str, message: Message, now: float) -> Outbox:
        try:
            match message:
                case Welcome():
                    return [(HUB, self._load(message))]
                case InitProcessGroup():
                    capacity = self._init_process_group(message)
                    return [(HUB, self._transfers.ready(capacity) if self._transfers else Ready(capacity=capacity))]
                case LoadAdapter() if self._loaded and self._loaded.lora_slots:
                    self._adapter_loader.start(message, self._loaded.lora_slots, self._next_step_number)
                case ImageBytes() if self._image_encoder:
                    self._image_encoder.receive(message)
                case Profile() if self._loaded:
                    return self._profiler.start(sender, message, self._loaded.welcome.settings, now)
                case CancelProfile():
                    return self._profiler.cancel(sender)
        except torch.OutOfMemoryError as error:
            summary = " ".join(str(error).split(". ")[:3])  # torch's later sentences are about tuning its allocator
            raise NoRoomError(
                f"the model does not fit: {summary}. Lower --max-batch-tokens, "
                "--max-batch-size or --kv-cache-tokens, or raise --tensor-parallel"
            ) from None
        return []

    def _load(self, welcome: Welcome) -> RegisterRank:
        if self._loaded is None:
            self._loaded = load_model(welcome, self._context)
            self._transfers = self._open_transfers(self._loaded)
        else:
            adopt_welcome(self._loaded, welcome, self._context)
        transfer_address = self._transfers.address if self._transfers else ""
        return self._loaded.registration.model_copy(update={"transfer_address": transfer_address})

    def _open_transfers(self, loaded: LoadedModel) -> KvTransfers | None:
        if not isinstance(loaded.runner, ModelRunner):
            return None
        rank = loaded.registration
        store = BlockStore(self._context.device, loaded.runner.block_copier.memories, rank.kv_format, rank.rank)
        return KvTransfers(loaded, store, self._bus, self._context.settings)

    def _init_process_group(self, message: InitProcessGroup) -> Capacity:
        assert self._loaded
        timeout = COLLECTIVE_TIMEOUT_FACTOR * self._loaded.welcome.settings.member_timeout
        device = self._context.device
        self._parallel_group.init(message.rendezvous_id, timeout, device.place)
        if self._parallel_group.world_size > 1:
            device.wait_timeout = timeout
        capacity = self._loaded.capacity
        if isinstance(self._loaded.runner, ModelRunner):
            limits = BatchLimits(capacity.max_batch_size, capacity.max_batch_tokens, capacity.draft_rows)
            self._loaded.runner.capture_graphs(clamp_graph_sizes(self._loaded.graph_sizes, limits))
        update = {"initial_batch_tokens": self._initial_batch_tokens, "multi_step_seconds": self._multi_step_seconds()}
        self._initial_batch_tokens = NO_LIMIT
        return capacity.model_copy(update=update)

    def _multi_step_seconds(self) -> float:
        assert self._loaded
        is_ruled_out = (
            not isinstance(self._context.device, CpuDevice)  # it would stand idle while the host reads each result
            or self._parallel_group.world_size > 1  # the ranks would see the next Step at different times
            or self._loaded.capacity.num_state_slots > 0  # a snapshot needs the scheduler to know the exact position
        )
        return 0 if is_ruled_out else self._context.settings.multi_step_time

    def _queue_step(self, step: Step) -> None:
        if step.number != self._next_step_number:
            raise ConnectionLostError(f"step {step.number} came where {self._next_step_number} was due")
        self._next_step_number += 1
        self._queued.append(step)
        if self._transfers:
            self._transfers.receive_step(step.cache_update)

    def _run_steps(self, now: float) -> Outbox:
        """Runs one step of a multi-step at most, so the bus is read between two of them."""
        if self._multi_step:
            if self._queued:
                return self._end_multi_step(self._multi_step)
            return self._advance_multi_step(self._multi_step)
        while self._queued and self._queued[0].max_steps == 1:
            self._last_launch_time = now
            self._in_flight.append(self._launch(self._queued.popleft()))
        if self._queued and not self._in_flight:
            self._multi_step = MultiStep(self._queued.popleft())
            return self._advance_multi_step(self._multi_step)
        return self._collect_result(now)

    def _advance_multi_step(self, multi_step: MultiStep) -> Outbox:
        in_flight = self._launch(multi_step.next_step)
        assert isinstance(in_flight, InFlightStep)
        in_flight.add_to_result(multi_step.result)
        return [] if multi_step.advance() else self._end_multi_step(multi_step)

    def _end_multi_step(self, multi_step: MultiStep) -> Outbox:
        self._multi_step = None
        if self._transfers:
            self._transfers.finish_step()
        return [(HUB, multi_step.final_result())]

    def _launch(self, step: Step) -> InFlightStep | FinishedStep | Download:
        assert self._loaded
        runner = self._loaded.runner
        launched: InFlightStep | FinishedStep | Download
        try:
            if not step.sequence_ids and isinstance(runner, ModelRunner):
                with torch.inference_mode():
                    launched = runner.launch_copies(step)
            else:
                with torch.inference_mode(), self._profiler.record_step(step):
                    launched = runner.launch(step)
        except torch.OutOfMemoryError:
            # The scheduler counts this step's blocks as written, so the worker must join again.
            raise self._out_of_memory_error(sum(step.num_scheduled_tokens)) from None
        if step.image_update and self._image_encoder:  # Only now, since the step may drop its new sequences' images.
            self._image_encoder.update(step.image_update)
        return launched

    def _out_of_memory_error(self, num_step_tokens: int) -> ConnectionLostError:
        """Halve the token budget if that may help. If not, the step's requests are suspects, as after a crash."""
        assert self._loaded
        model = self._loaded.welcome.model
        min_tokens = math.ceil(MIN_TOKEN_BUDGET_SHARE * self._loaded.capacity.max_batch_tokens)
        if model.is_embedding_model:  # an embedding's input is never chunked
            min_tokens = max(min_tokens, model.max_input_tokens)
        cause = f"out of memory in a step of {num_step_tokens} tokens"
        if num_step_tokens <= min_tokens:
            return ConnectionLostError(cause)
        self._initial_batch_tokens = max(min_tokens, num_step_tokens // 2)
        return BlamelessRejoinError(f"{cause}; steps have {self._initial_batch_tokens} for a while")

    def _collect_result(self, now: float) -> Outbox:
        if not self._in_flight:
            return []
        # With a second step queued, waiting for the first leaves the device no gap. With none, the bus comes first.
        is_lone_unfinished_step = len(self._in_flight) == 1 and not self._in_flight[0].done()
        if is_lone_unfinished_step and now - self._last_launch_time < MAX_POLL_SECONDS:
            return []
        step = self._in_flight.popleft()
        outbox: Outbox = []
        if isinstance(step, Download):
            step.wait()
        else:
            result = step.wait_result()
            outbox = [(HUB, result)] if self._parallel_group.rank == 0 else []
        if self._transfers:
            self._transfers.finish_step()
        return outbox
