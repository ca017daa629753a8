"""How the tenants of one group share the tokens that a step has left for prefills."""

from collections import deque
from collections.abc import Iterable, Iterator

from tokenbus_common.fairness import VirtualClock
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.tenant import Tenant


def in_turns(prefills: Iterable[Sequence], step: ScheduledStep, clock: VirtualClock) -> Iterator[Sequence]:
    """Yield the prefills by weighted fair queueing, until the step is full. Each tenant's keep their order.

    A tenant is charged the tokens that the caller adds to the step before it takes the next sequence.
    """
    queues: dict[Tenant, deque[Sequence]] = {}
    for sequence in prefills:
        queues.setdefault(sequence.tenant, deque()).append(sequence)
    while queues and step.token_budget:
        tenant = min(queues, key=lambda tenant: clock.start_time(tenant.name))
        budget_before = step.token_budget
        yield queues[tenant].popleft()
        if num_tokens := budget_before - step.token_budget:
            clock.charge(tenant.name, num_tokens, tenant.weight)
        if not queues[tenant]:
            del queues[tenant]
