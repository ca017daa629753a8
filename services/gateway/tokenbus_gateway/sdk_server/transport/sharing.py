"""How connections share the gateway's memory and its event loop."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

TIME_SLICE_SECONDS = 0.005  # for reading commands, before the event loop gets to its other work

Step = Callable[[], bool]  # does one bounded piece of work, and says whether there may be more


class Holder(Protocol):
    def abort(self, cause: str) -> None: ...


class Budget:
    """A limit on what all connections hold together.

    Past the limit, the connection that has held its share the longest is aborted. A working client holds its share
    only for a moment, so stalled connections cannot lock it out.
    """

    def __init__(self, limit: int, unit: str) -> None:
        self._total = 0
        self._limit = limit
        self._cause = f"the port has over {limit} {unit}"
        self._shares: dict[Holder, int] = {}  # the oldest first

    def hold(self, holder: Holder, share: int) -> None:
        """Set a holder's share. The holder itself may be aborted as a result."""
        if not share:
            self.release(holder)
            return
        self._total += share - self._shares.get(holder, 0)
        self._shares[holder] = share
        while self._total > self._limit:
            oldest = next(iter(self._shares))
            self.release(oldest)
            oldest.abort(self._cause)

    def release(self, holder: Holder) -> None:
        self._total -= self._shares.pop(holder, 0)


class RoundRobin:
    """Runs the connections' steps in turn, so that a flood delays neither other clients nor running streams."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._steps: dict[Step, None] = {}  # an ordered set
        self._is_scheduled = False

    def add(self, step: Step) -> None:
        self._steps[step] = None
        self._schedule()

    def _schedule(self) -> None:
        if self._steps and not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._run_slice)

    def _run_slice(self) -> None:
        end_time = time.monotonic() + TIME_SLICE_SECONDS
        try:
            while self._steps:
                step = next(iter(self._steps))
                del self._steps[step]
                if step():
                    self._steps[step] = None
                if time.monotonic() >= end_time:
                    break
        finally:
            self._is_scheduled = False
            self._schedule()
