"""Answering LoadAdapter: a thread downloads and reads the adapter, and the step loop writes it a piece at a time."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.model.adapter_files import fetch_adapter
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.model_info import AdapterInfo
from tokenbus_common.protocol.steps import AdapterLoaded, LoadAdapter
from tokenbus_common.settings import ModelSource
from tokenbus_worker.layers.lora_slots import AdapterWeights, LoraSlots

POLL_SECONDS = 0.005
MAX_WEIGHTS_PER_TICK = 2 << 20  # which bounds how long a step waits for a slot's writes


@dataclass(eq=False)
class _Load:
    slot: int
    num_earlier_steps: int  # These may still use the slot's old contents.
    weights: Future[AdapterWeights]
    writes: Iterator[int] | None = None


class AdapterLoader:
    """The scheduler sends one LoadAdapter at a time for a slot, which bounds the threads and their memory."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._slots: LoraSlots  # from the first `start` on
        self._loads: list[_Load] = []

    def start(self, message: LoadAdapter, slots: LoraSlots, num_received_steps: int) -> None:
        self._slots = slots
        load = _Load(message.slot, num_received_steps, Future())
        self._loads.append(load)
        threading.Thread(target=self._read, args=(message.adapter, load.weights), name="adapter", daemon=True).start()

    def tick(self, num_launched_steps: int) -> Outbox:
        """A device runs its work in order, so a write never overtakes a step that has been launched."""
        for load in self._loads:
            if load.weights.done() and load.num_earlier_steps <= num_launched_steps:
                return self._advance(load)
        return []

    def poll_timeout(self) -> float:
        if not self._loads:
            return math.inf
        return 0 if any(load.weights.done() for load in self._loads) else POLL_SECONDS

    def discard(self) -> None:
        self._loads.clear()

    def _read(self, adapter: AdapterInfo, weights: Future[AdapterWeights]) -> None:
        try:
            weights.set_result(self._slots.read(adapter.name, fetch_adapter(adapter, self._source)))
        except FatalError as error:
            weights.set_exception(error)
        except Exception as error:  # No file may end the worker, or leave the scheduler without an answer.
            log.exception("reading an adapter failed", adapter=adapter.name)
            weights.set_exception(FatalError(f"cannot read the adapter {adapter.name}: {error!r}"))

    @torch.inference_mode()
    def _advance(self, load: _Load) -> Outbox:
        if error := load.weights.exception():
            return self._finish(load, failure=str(error))
        if load.writes is None:
            load.writes = self._slots.write(load.slot, load.weights.result())
        num_written = 0
        for num_weights in load.writes:
            num_written += num_weights
            if num_written >= MAX_WEIGHTS_PER_TICK:
                return []
        return self._finish(load, failure=None)

    def _finish(self, load: _Load, failure: str | None) -> Outbox:
        self._loads.remove(load)
        return [(HUB, AdapterLoaded(slot=load.slot, failure=failure))]
