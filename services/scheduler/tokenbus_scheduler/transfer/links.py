"""How fast blocks go from one group to another, or from a group's disk to its device."""

from typing import NamedTuple

from tokenbus_scheduler.planner.group import GroupScheduler

ASSUMED_BYTES_PER_SECOND = 1e9  # Of one rank, until a copy has been timed.
MIN_TIMED_BYTES = 4 << 20  # A smaller copy's time is mostly latency.
SPEED_DECAY = 0.5
# A link that is too slow or has failed gets no copies, so it is measured again only once its record has expired.
SPEED_LIFETIME_SECONDS = 120.0
FAILURE_LIFETIME_SECONDS = 15.0  # It doubles with each failure in a row.
MAX_FAILURE_LIFETIME_SECONDS = 900.0


class _Measurement(NamedTuple):
    bytes_per_second: float  # Zero after a failure.
    expires_at: float
    failure_lifetime: float = 0.0


class Links:
    def __init__(self) -> None:
        self._measurements: dict[tuple[GroupScheduler, GroupScheduler], _Measurement] = {}

    def bytes_per_second(self, source: GroupScheduler, target: GroupScheduler, now: float) -> float:
        """Zero if the target cannot use or reach the source's blocks."""
        if source is not target and not can_lend(source, target):
            return 0
        measurement = self._measurements.get((source, target))
        if measurement and now < measurement.expires_at:
            return measurement.bytes_per_second
        return ASSUMED_BYTES_PER_SECOND

    def record_copy(
        self, source: GroupScheduler, target: GroupScheduler, num_bytes: int, seconds: float, now: float
    ) -> None:
        previous = self._measurements.get((source, target))
        if num_bytes < MIN_TIMED_BYTES or seconds <= 0:
            if previous and previous.failure_lifetime:
                del self._measurements[source, target]
            return
        speed = num_bytes / seconds
        if previous and previous.bytes_per_second and now < previous.expires_at:
            speed += SPEED_DECAY * (previous.bytes_per_second - speed)
        self._measurements[source, target] = _Measurement(speed, now + SPEED_LIFETIME_SECONDS)

    def record_upper_bound(self, source: GroupScheduler, target: GroupScheduler, speed: float, now: float) -> None:
        previous = self._measurements.get((source, target))
        failure_lifetime = previous.failure_lifetime if previous else 0
        self._measurements[source, target] = _Measurement(speed, now + SPEED_LIFETIME_SECONDS, failure_lifetime)

    def record_failure(self, source: GroupScheduler, target: GroupScheduler, now: float) -> None:
        previous = self._measurements.get((source, target))
        if previous and not previous.bytes_per_second and now < previous.expires_at:
            return  # Copies that were under way together fail together.
        lifetime = max(FAILURE_LIFETIME_SECONDS, 2 * previous.failure_lifetime if previous else 0)
        lifetime = min(lifetime, MAX_FAILURE_LIFETIME_SECONDS)
        self._measurements[source, target] = _Measurement(0, now + lifetime, lifetime)

    def remove_group(self, group: GroupScheduler) -> None:
        self._measurements = {pair: value for pair, value in self._measurements.items() if group not in pair}


def can_lend(source: GroupScheduler, target: GroupScheduler) -> bool:
    return bool(source.info.transfer_addresses) and source.info.kv_format == target.info.kv_format
