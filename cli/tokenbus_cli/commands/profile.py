"""`tokenbus profile`: asking a worker for a trace, and joining its parts in one file."""

import gzip
import json
import os
import sys
from pathlib import Path

from tokenbus_cli.commands.connection import OperatorConnection, connect_operator
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import ClusterStatus
from tokenbus_common.protocol.operator import CancelProfile, Profile, TracePart
from tokenbus_common.settings import ProfileSettings


def write_profile(address: BusAddress, settings: ProfileSettings) -> None:
    output = settings.output
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise FatalError(f"cannot write to {output} (--output)")
    with connect_operator(address) as visit:
        worker = _choose(visit.expect(ClusterStatus), settings.worker)
        print(f"recording the next {settings.steps} steps of {worker}; send it requests", file=sys.stderr, flush=True)
        try:
            parts = _record(visit, worker, settings)
        finally:
            visit.send(worker, CancelProfile())
    if not parts:
        raise FatalError(f"{worker} ran no step in {settings.timeout:g} s; send requests meanwhile, or raise --timeout")
    try:
        _join(parts, output)
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot write the trace to {output}: {error}") from None
    print(f"wrote {sum(part.steps for part in parts)} steps to {output}; open it at https://ui.perfetto.dev")


def _choose(roster: ClusterStatus, wanted: str | None) -> str:
    workers = [member for member in roster.members if member.role == "worker"]
    if not workers:
        raise FatalError("no worker is ready")
    if wanted is None:
        return min(workers, key=lambda member: (-member.running, member.rank)).id
    if wanted not in (ids := [member.id for member in workers]):
        raise FatalError(f"there is no worker {wanted}; the bus has {', '.join(ids)}")
    return wanted


def _record(visit: OperatorConnection, worker: str, settings: ProfileSettings) -> list[TracePart]:
    visit.send(worker, Profile(steps=settings.steps, seconds=settings.timeout))
    parts: list[TracePart] = []
    for message in visit.messages(settings.timeout + visit.shared.step_timeout):
        if isinstance(message, ClusterStatus) and all(member.id != worker for member in message.members):
            raise FatalError(f"{worker} left the bus before its trace was complete")
        if isinstance(message, TracePart):
            if message.failure:
                raise FatalError(f"{worker} gave the trace up: {message.failure}")
            parts += [message] if message.steps else []
            if message.last:
                return parts
    raise FatalError(f"{worker} does not answer")


def _join(parts: list[TracePart], output: Path) -> None:
    """One part at a time, since a parsed trace takes a hundred times the memory. They share one clock."""
    with gzip.open(output, "wt", compresslevel=3) if output.suffix == ".gz" else output.open("w") as file:
        for index, part in enumerate(parts):
            trace = json.loads(gzip.decompress(part.gzipped))
            events = json.dumps(trace.pop("traceEvents"))[1:-1]
            file.write(f",{events}" if index else f'{json.dumps(trace)[:-1]}, "traceEvents": [{events}')
        file.write("]}")
