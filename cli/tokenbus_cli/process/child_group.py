"""The children of one role on one bus, across the restarts of their processes."""

from dataclasses import dataclass

from tokenbus_cli.process.child_handle import ChildHandle
from tokenbus_cli.process.service import ServiceSpec

MIN_RESTART_DELAY = 0.05
MAX_RESTART_DELAY = 10.0
MAX_FAILED_STARTS = 5


@dataclass(frozen=True)
class Failure:
    cause: str
    lacks_room: bool = False  # of memory or of a free GPU


@dataclass(eq=False)
class Child:
    spec: ServiceSpec
    handle: ChildHandle | None = None  # None while the child waits for its restart
    restart_at: float = 0.0
    restart_delay: float = MIN_RESTART_DELAY
    num_failed_starts: int = 0  # processes in a row that ended before they were ready

    @property
    def ready(self) -> bool:
        return self.handle is not None and self.handle.has_been_ready

    @property
    def replica(self) -> int:
        """A key that the ranks of one worker group share. Any other child is a replica by itself."""
        return self.spec.ranks.master_port if self.spec.role == "worker" else id(self)

    def schedule_restart(self, now: float, *, was_stable: bool) -> None:
        self.restart_delay = MIN_RESTART_DELAY if was_stable else min(2 * self.restart_delay, MAX_RESTART_DELAY)
        self.restart_at = now + self.restart_delay

    def send_signal(self, signum: int) -> None:
        if self.handle:
            self.handle.process.send_signal(signum)


class ChildGroup:
    def __init__(self, specs: list[ServiceSpec]) -> None:
        self.children = [Child(spec) for spec in specs]
        self.failure: Failure | None = None  # a cause that restarts have not mended, or cannot
        self.has_been_ready = False
        self.is_ending = False  # No child is started again.
        self.kill_at: float | None = None  # when the children that are left get SIGKILL

    @property
    def can_serve(self) -> bool:
        """One ready child is enough. A worker is ready only once its whole group is."""
        return not self.is_ending and any(child.ready for child in self.children)

    @property
    def is_settled(self) -> bool:
        """Whether no child is still on its first start."""
        return all(child.ready or child.num_failed_starts for child in self.children)

    @property
    def has_ended(self) -> bool:
        return self.is_ending and not any(child.handle for child in self.children)

    @property
    def drain_seconds(self) -> float:
        return max((child.spec.drain_seconds for child in self.children), default=0)

    def update(self, spec: ServiceSpec) -> None:
        """Give every child this spec, now and at its restarts."""
        for child in self.children:
            if child.spec != spec:
                child.spec = spec
                if child.handle:
                    child.handle.send_spec(spec)

    def drain(self, signum: int) -> None:
        """Let the children end in their own time."""
        self.is_ending = True
        for child in self.children:
            child.send_signal(signum)

    def count_failed_start(self, child: Child, cause: str) -> None:
        """The group has failed once none of its replicas can start."""
        child.num_failed_starts += 1
        replicas = {other.replica for other in self.children}
        failing_replicas = {other.replica for other in self.children if other.num_failed_starts >= MAX_FAILED_STARTS}
        if failing_replicas == replicas and not self.failure:
            role = child.spec.role
            self.failure = Failure(f"the {role} has failed to start {MAX_FAILED_STARTS} times in a row: {cause}")
