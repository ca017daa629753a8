"""The state of all buses together, for /status and the metrics."""

import os
import socket
from collections import Counter
from typing import Any

from tokenbus_common.protocol.control import BlockUsage, ClusterStatus, MemberInfo
from tokenbus_gateway.catalog import ServedModel
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.metrics import GaugeValues
from tokenbus_gateway.upstream import Upstream

SHOWN_FIELDS = {"members", "running", "waiting", "blocks"}
HIDDEN_PROBLEM = "a part of the config file is not in force; the server's log says why"


def total_status(upstreams: list[Upstream]) -> ClusterStatus:
    """A gateway is a member of every bus, and is listed once."""
    clusters = [upstream.cluster for upstream in upstreams]
    members: list[MemberInfo] = []
    gateway_indices: dict[tuple[str, int], int] = {}
    for member in (member for cluster in clusters for member in cluster.members):
        index = len(members)
        if member.role == "gateway" and len(clusters) > 1:
            index = gateway_indices.setdefault((member.host, member.pid), index)
        if index == len(members):
            members.append(member)
        else:
            members[index] = member.model_copy(update={"running": members[index].running + member.running})
    blocks: Counter[str] = Counter()
    for cluster in clusters:
        blocks.update(dict(cluster.blocks))
    return ClusterStatus(
        members=members,
        running=sum(cluster.running for cluster in clusters),
        waiting=sum(cluster.waiting for cluster in clusters),
        blocks=BlockUsage(**blocks),
    )


def status_report(table: RequestTable, tenant: str = "") -> dict[str, Any]:
    """The body of /status, as this tenant may see it."""
    upstreams = table.catalog.upstreams
    total = total_status(upstreams)
    if not total.members:  # without a scheduler, a gateway knows only of itself
        own = MemberInfo(role="gateway", id=upstreams[0].id, host=socket.gethostname(), pid=os.getpid())
        total = total.model_copy(update={"members": [own]})
    models = [_model_report(model, table.unsent.count(model)) for model in table.catalog.models]
    problems = table.plan.problems
    if tenant in table.plan.tenants:  # A problem may name other tenants, and quote the config file.
        problems = [HIDDEN_PROBLEM] * len(problems)
    return {**_shown(total, len(table.unsent)), "models": models, "problems": problems}


def render_metrics(table: RequestTable, tenant: str = "") -> bytes:
    """The body of /metrics. A tenant of the config file sees no other tenant's series."""
    by_model = {
        model: _with_held(total_status(model.upstreams), table.unsent.count(model)) for model in table.catalog.models
    }
    values = GaugeValues(
        total=total_status(table.catalog.upstreams),
        by_model=by_model,
        num_open_requests=len(table.requests),
        num_problems=len(table.plan.problems),
    )
    return table.metrics.render(values, only_tenant=tenant if tenant in table.plan.tenants else None)


def unavailable_cause(model: ServedModel) -> str | None:
    """None if the model serves."""
    upstream = model.upstream
    if upstream.is_serving:
        return None
    if model.plan.failure:
        return model.plan.failure
    return f"there is no {upstream.missing[0]}" if upstream.missing else "its workers are being replaced"


def _model_report(model: ServedModel, num_held: int) -> dict[str, Any]:
    cause = unavailable_cause(model)
    report = {"name": model.name, "serving": cause is None, "adapters": model.adapter_names}
    if model.info:
        report["task"] = model.info.task
    if cause:
        report["cause"] = cause
    return {**report, **_shown(total_status(model.upstreams), num_held)}


def _shown(cluster: ClusterStatus, num_held: int) -> dict[str, Any]:
    return _with_held(cluster, num_held).model_dump(include=SHOWN_FIELDS, exclude_none=True)


def _with_held(cluster: ClusterStatus, num_held: int) -> ClusterStatus:
    """`num_held` requests wait in the gateway."""
    return cluster.model_copy(update={"waiting": cluster.waiting + num_held})
