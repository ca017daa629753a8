"""The two rules by which tenants share what is scarce: whose turn it is, and how much of a limit one may take."""

MAX_HELD_PER_FREE = 3  # So a tenant by itself takes three quarters of a limit.


def leaves_room_for_others(held: int, wanted: int, free: int) -> bool:
    """Whether a tenant that has `held` of a limit may take `wanted` more, while `free` is left.

    The threshold falls as the limit fills, so some of it stays free however many tenants are busy. A tenant that holds
    nothing may always take what is free.
    """
    return not held or held + wanted <= MAX_HELD_PER_FREE * (free - wanted)


def most_for_one_tenant(limit: int) -> int:
    """What `leaves_room_for_others` lets a tenant take, one by one, while no other holds any."""
    return max(1, limit * MAX_HELD_PER_FREE // (MAX_HELD_PER_FREE + 1))


class VirtualClock:
    """Start-time fair queueing: the tenant with the lowest `start_time` is served next, and then charged.

    Busy tenants are served in proportion to their weights, and an idle one saves nothing up.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._finish_times: dict[str, float] = {}  # by tenant

    def start_time(self, tenant: str) -> float:
        return max(self._now, self._finish_times.get(tenant, 0.0))

    def charge(self, tenant: str, cost: float, weight: float) -> None:
        self._now = self.start_time(tenant)
        self._finish_times[tenant] = self._now + cost / weight
