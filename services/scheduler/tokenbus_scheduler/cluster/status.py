"""The roster that the gateways get: the ready members and their load."""

from collections import Counter

from tokenbus_common.protocol.control import Blocks, Member, Roster
from tokenbus_scheduler.cluster.membership import Membership


def draw_roster(scheduler: Member, membership: Membership, sequences: int, load: Counter[str]) -> Roster:
    members = [scheduler.model_copy(update={"running": sequences})]
    for member, seat in membership.seats.items():
        if seat.ready and seat.hello.role not in ("worker", "operator"):
            members.append(
                Member(role=seat.hello.role, id=member, host=seat.hello.host, pid=seat.hello.pid, running=load[member])
            )
    groups = membership.groups.values()
    usages = [group.pool.usage() for group in groups]
    for group, usage in zip(groups, usages, strict=True):
        for rank, member in enumerate(group.ranks):
            hello = membership.seats[member].hello
            members.append(
                Member(
                    role="worker",
                    id=member,
                    host=hello.host,
                    pid=hello.pid,
                    running=len(group.running),
                    group=group.name,
                    rank=rank,
                    blocks=usage,
                )
            )
    running = sum(len(group.running) for group in groups)
    blocks = Blocks(**{name: sum(getattr(usage, name) for usage in usages) for name in Blocks.model_fields})
    return Roster(members=members, running=running, waiting=sequences - running, blocks=blocks)
