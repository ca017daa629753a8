"""The cluster's status as gateways and operators get it: the members that are ready, and their load."""

from collections import Counter

from tokenbus_common.protocol.control import BlockUsage, ClusterStatus, MemberInfo
from tokenbus_scheduler.cluster.membership import Membership
from tokenbus_scheduler.planner.group import GroupScheduler


def cluster_status(
    scheduler: MemberInfo, membership: Membership, num_sequences: int, load: Counter[str]
) -> ClusterStatus:
    """`load` counts the open sequences of each gateway and detokenizer, by member id."""
    members = [scheduler.model_copy(update={"running": num_sequences})]
    for member_id, state in membership.members.items():
        hello = state.hello
        # A worker is listed below, once its whole group is ready.
        if state.ready and hello.role not in ("worker", "operator"):
            info = MemberInfo(role=hello.role, id=member_id, host=hello.host, pid=hello.pid, running=load[member_id])
            members.append(info)

    groups = membership.groups.values()
    usages = []
    for group in groups:
        usage = group.cache.usage()
        usages.append(usage)
        members += _workers(group, usage, membership)

    num_running = sum(len(group.running) for group in groups)
    total_usage = BlockUsage(
        used=sum(usage.used for usage in usages),
        cached=sum(usage.cached for usage in usages),
        total=sum(usage.total for usage in usages),
    )
    notices = [state.notice for state in membership.members.values() if state.notice]
    return ClusterStatus(
        members=members,
        running=num_running,
        waiting=num_sequences - num_running,
        blocks=total_usage,
        draining=any(notice.draining for notice in notices),
        failures={name: cause for notice in notices for name, cause in notice.failures.items()},
    )


def _workers(group: GroupScheduler, usage: BlockUsage, membership: Membership) -> list[MemberInfo]:
    workers = []
    for rank, member_id in enumerate(group.member_ids):
        hello = membership.members[member_id].hello
        worker = MemberInfo(
            role="worker",
            id=member_id,
            host=hello.host,
            pid=hello.pid,
            running=len(group.running),
            group=group.name,
            rank=rank,
            phase=group.info.phase,
            blocks=usage,
            numerics_id=group.numerics_id,
        )
        workers.append(worker)
    return workers
