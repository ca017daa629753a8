"""A queue of jobs, of which only a few run at once. Tenants take turns, and each one's jobs keep their order."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenbus_common.fairness import VirtualClock
from tokenbus_tokenizer.sandbox.client import JobProcess, Sandbox
from tokenbus_tokenizer.sandbox.job import JobResult, Limits

Key = TypeVar("Key", bound=Hashable)


@dataclass
class _Job(Generic[Key]):
    key: Key
    job_input: bytes
    limits: Limits
    tenant: str
    weight: float
    is_cancelled: bool = False
    was_retried: bool = False


class JobQueue(Generic[Key]):
    """The caller names each job by a key. Several queues may share a sandbox, and then do not wait for each other."""

    def __init__(self, sandbox: Sandbox, max_running: int) -> None:
        self.num_bytes = 0  # in the inputs of the waiting and running jobs
        self._sandbox = sandbox
        self._max_running = max_running
        self._waiting: dict[Key, _Job[Key]] = {}
        self._clock = VirtualClock()
        # A cancelled job counts as running until its process has ended, so that `max_running` bounds the memory.
        self._running: list[tuple[_Job[Key], JobProcess]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def num_bytes_of(self, tenant: str) -> int:
        jobs = [*self._waiting.values(), *(job for job, _ in self._running)]
        return sum(len(job.job_input) for job in jobs if job.tenant == tenant and not job.is_cancelled)

    def submit(self, key: Key, job_input: bytes, limits: Limits, tenant: str = "", weight: float = 1) -> None:
        self._waiting[key] = _Job(key, job_input, limits, tenant, weight)
        self.num_bytes += len(job_input)
        self._start_waiting()

    def cancel(self, key: Key) -> None:
        """Drops or kills the job, which then has no result. Does nothing if the queue has no such job."""
        if key in self._waiting:
            self.num_bytes -= len(self._waiting.pop(key).job_input)
        for job, process in self._running:
            if job.key == key and not job.is_cancelled:
                job.is_cancelled = True
                self.num_bytes -= len(job.job_input)
                self._sandbox.kill_job(process)

    def poll(self) -> dict[Key, JobResult]:
        """Returns the results of the jobs that have ended, and starts waiting jobs in their place."""
        if not self._running:
            return {}
        self._sandbox.poll()
        results = {}
        still_running = []
        for job, process in self._running:
            if process.result is None:
                still_running.append((job, process))
            elif job.is_cancelled:
                continue
            elif process.result.was_lost and not job.was_retried:
                job.was_retried = True  # Only once, since a fork server may be unable to start at all.
                still_running.append((job, self._sandbox.start_job(job.job_input, job.limits)))
            else:
                self.num_bytes -= len(job.job_input)
                results[job.key] = process.result
        self._running = still_running
        self._start_waiting()
        return results

    def _start_waiting(self) -> None:
        while self._waiting and len(self._running) < self._max_running:
            job = min(self._waiting.values(), key=lambda job: self._clock.start_time(job.tenant))
            del self._waiting[job.key]
            self._clock.charge(job.tenant, job.limits.cpu_seconds, job.weight)
            self._running.append((job, self._sandbox.start_job(job.job_input, job.limits)))
