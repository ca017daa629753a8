"""Replays a record, and prints its timeline and whether the same decisions followed."""

from datetime import UTC, datetime
from typing import BinaryIO

from tokenbus_scheduler.record import file_format
from tokenbus_scheduler.record.checker import DecisionChecker
from tokenbus_scheduler.record.file_format import Header
from tokenbus_scheduler.record.printable import printable
from tokenbus_scheduler.record.reader import RecordReader
from tokenbus_scheduler.record.timeline import Timeline


def replay_record(file: BinaryIO, slow_seconds: float) -> bool:
    """Returns False if the very code that wrote the record decides differently now. Raises RecordError.

    The check stops at the first difference, and the timeline goes on to the record's end.
    """
    reader = RecordReader(file)
    header = reader.header
    now = header.start_time

    def show(line: str) -> None:
        print(f"{now - header.start_time:10.3f} s  {line}")

    try:
        print(_title(header))
    except (ValueError, OverflowError, OSError):
        raise reader.damage("its start is no date") from None
    timeline = Timeline(slow_seconds)
    checker = DecisionChecker(header)
    difference = None
    for event in reader.events():
        now = event.time
        try:
            lines = timeline.lines(event)
        except ValueError:
            raise reader.damage("a message is invalid") from None
        for line in lines:
            show(line)
        if difference is None and (difference := checker.check(event)):
            show(f"the first difference: {difference}")
    for line in timeline.last_lines(now):
        show(line)
    if reader.end_cause is None:
        show("the record is cut off: its scheduler was killed or still runs, or the disk failed")
    else:
        show(f"the record ends: {printable(reader.end_cause)}")

    if difference is None:
        print(f"all {checker.num_decisions} decisions are the same")
        return True
    print(f"{checker.num_decisions} decisions are the same, and then {difference}")
    code_digest = file_format.code_digest()
    if header.code_digest == code_digest:
        return False
    print(
        f"this is another version of the scheduler, tokenbus {file_format.release()} (code {code_digest}), so it may "
        "decide differently; the timeline is the recorded one, and the version that wrote it can check the rest"
    )
    return True


def _title(header: Header) -> str:
    start = datetime.fromtimestamp(header.start_unix_time, UTC)
    return (
        f"scheduler of {printable(header.model)} (host {printable(header.host)}, pid {header.pid}), "
        f"started {start:%Y-%m-%d %H:%M:%S} UTC, "
        f"tokenbus {printable(header.release)} (code {printable(header.code_digest)})"
    )
