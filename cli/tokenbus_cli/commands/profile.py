"""`tokenbus profile`: requesting a trace from a worker, and merging its parts into one file."""

import gzip
import json
import sys
from pathlib import Path
from typing import TextIO

from tokenbus_cli.commands.connection import OperatorConnection, connect_operator
from tokenbus_cli.output_paths import is_writable
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import ClusterStatus
from tokenbus_common.protocol.operator import CancelProfile, Profile, TracePart
from tokenbus_common.settings import ProfileSettings

GZIP_LEVEL = 3


def write_profile(address: BusAddress, model_name: str | None, settings: ProfileSettings) -> None:
    """Record a worker's next steps, and write them to `settings.output` as a Chrome trace."""
    output = settings.output
    if not is_writable(output):
        raise FatalError(f"cannot write to {output} (--output)")

    with connect_operator(address, model_name) as connection:
        worker_id = _choose_worker(connection.expect(ClusterStatus), settings.worker)
        notice = f"recording the next {settings.steps} steps of {worker_id}; send it requests"
        print(notice, file=sys.stderr, flush=True)
        try:
            parts = _record_trace(connection, worker_id, settings)
        finally:
            connection.send(worker_id, CancelProfile())
    if not parts:
        raise FatalError(
            f"{worker_id} ran no step in {settings.timeout:g} s; send requests meanwhile, or raise --timeout"
        )

    try:
        with _open_output(output) as file:
            _merge_parts(parts, file)
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot write the trace to {output}: {error}") from None
    num_steps = sum(part.steps for part in parts)
    print(f"wrote {num_steps} steps to {output}; open it at https://ui.perfetto.dev")


def _choose_worker(cluster: ClusterStatus, requested_id: str | None) -> str:
    """The id of the requested worker, or else of rank 0 of the busiest group."""
    workers = [member for member in cluster.members if member.role == "worker"]
    if not workers:
        raise FatalError("no worker is ready")
    if requested_id is None:
        busiest = min(workers, key=lambda worker: (-worker.running, worker.rank))
        return busiest.id
    worker_ids = [worker.id for worker in workers]
    if requested_id not in worker_ids:
        raise FatalError(f"there is no worker {requested_id}; the bus has {', '.join(worker_ids)}")
    return requested_id


def _record_trace(connection: OperatorConnection, worker_id: str, settings: ProfileSettings) -> list[TracePart]:
    """The parts of the trace that hold at least one step."""
    connection.send(worker_id, Profile(steps=settings.steps, seconds=settings.timeout))
    parts = []
    for message in connection.messages(settings.timeout + connection.shared.step_timeout):
        if isinstance(message, ClusterStatus):
            member_ids = [member.id for member in message.members]
            if worker_id not in member_ids:
                raise FatalError(f"{worker_id} left the bus before its trace was complete")
        elif isinstance(message, TracePart):
            if message.failure:
                raise FatalError(f"{worker_id} gave the trace up: {message.failure}")
            if message.steps:
                parts.append(message)
            if message.last:
                return parts
    raise FatalError(f"{worker_id} does not answer")


def _open_output(path: Path) -> TextIO:
    if path.suffix == ".gz":
        return gzip.open(path, "wt", compresslevel=GZIP_LEVEL)
    return path.open("w")


def _merge_parts(parts: list[TracePart], file: TextIO) -> None:
    """Write the first part's metadata, and the events of all parts, whose timestamps share one clock.

    A parsed trace takes a hundred times the memory of a gzipped one, so the parts are parsed one at a time.
    """
    for index, part in enumerate(parts):
        trace = json.loads(gzip.decompress(part.gzipped))
        events = json.dumps(trace.pop("traceEvents")).removeprefix("[").removesuffix("]")
        if index == 0:
            unclosed_metadata = json.dumps(trace).removesuffix("}")
            file.write(f'{unclosed_metadata}, "traceEvents": [')
        else:
            file.write(",")
        file.write(events)
    file.write("]}")
