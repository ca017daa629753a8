"""The roster that the gateways get: the ready members and their load."""

from collections import Counter

from tokenbus_common.protocol.control import BlockUsage, ClusterStatus, MemberInfo
from tokenbus_scheduler.cluster.membership import Membership


def draw_roster(scheduler: MemberInfo, membership: Membership, sequences: int, load: Counter[str]) -> ClusterStatus:
    members = [scheduler.model_copy(update={"running": sequences})]
    for member, seat in membership.members.items():
        if seat.ready and seat.hello.role not in ("worker", "operator"):
            members.append(
                MemberInfo(
                    role=seat.hello.role, id=member, host=seat.hello.host, pid=seat.hello.pid, running=load[member]
                )
            )
    groups = membership.groups.values()
    usages = [group.pool.usage() for group in groups]
    for group, usage in zip(groups, usages, strict=True):
        for rank, member in enumerate(group.ranks):
            hello = membership.members[member].hello
            members.append(
                MemberInfo(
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
    blocks = BlockUsage(**{name: sum(getattr(usage, name) for usage in usages) for name in BlockUsage.model_fields})
    return ClusterStatus(members=members, running=running, waiting=sequences - running, blocks=blocks)
