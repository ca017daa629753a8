"""Which sequence gives way when a tenant below its share finds no room in any group."""

from collections.abc import Collection, Iterable

from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.tenant import Resources, Tenant


def find_victim(
    sequence: Sequence, tenants: Iterable[Tenant], groups: Collection[GroupScheduler], total: Resources
) -> tuple[Sequence, GroupScheduler] | None:
    """A sequence to preempt for the queued `sequence`, and its group.

    The victim's tenant keeps at least the usage that the other one reaches. So it cannot preempt in return, and no
    tenant loses its only sequence.
    """
    usage_reached = sequence.tenant.usage(total, extra_slots=1, extra_blocks=sequence.num_blocks)
    heavier_tenants = [tenant for tenant in tenants if tenant.usage(total) > usage_reached]
    heavier_tenants.sort(key=lambda tenant: tenant.usage(total), reverse=True)
    usable_groups = [group for group in groups if group.can_take(sequence)]
    for tenant in heavier_tenants:
        candidates = [group for group in usable_groups if tenant in group.assigned.tenants]
        if not candidates:
            continue
        # If several victims are needed, this takes them from one group.
        group = max(candidates, key=lambda group: group.num_available_blocks)
        victim = _least_urgent(tenant, group)
        if victim and tenant.usage(total, extra_slots=-1, extra_blocks=-victim.num_blocks) >= usage_reached:
            return victim, group
    return None


def _least_urgent(tenant: Tenant, group: GroupScheduler) -> Sequence | None:
    """Among equals, the one that loses the least work. An isolated sequence stays, as it may cause a crash."""
    youngest_first = [*reversed(group.waiting), *reversed(group.running.values())]
    candidates = [sequence for sequence in youngest_first if sequence.tenant is tenant and not sequence.is_isolated]
    return max(candidates, key=lambda sequence: sequence.priority, default=None)
