"""`tokenbus replay`: running a scheduler's record again."""

import signal
import sys
from pathlib import Path

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import configure_logging
from tokenbus_common.settings import ProcessSettings
from tokenbus_scheduler.record.reader import RecordError
from tokenbus_scheduler.record.replay import replay_record


def replay(file: Path, *, slow: float = 10) -> None:
    """Print a record's timeline, and check that a new scheduler decides the same. If not, the exit status is 1.

    Args:
        file: A file from --record.
        slow: The seconds in the scheduler from which a request is listed as slow.
    """
    if not slow >= 0:
        raise FatalError(f"--slow {slow}: it must be 0 or more")
    # The timeline says what the scheduler would log.
    configure_logging("scheduler", ProcessSettings(log_level="error"))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A pipe into `head` ends this command quietly.
    try:
        with file.open("rb") as stream:
            is_consistent = replay_record(stream, slow)
    except OSError as error:
        raise FatalError(f"cannot replay {file}: {error.strerror}") from None
    except RecordError as error:
        raise FatalError(f"{file} {error}") from None
    if not is_consistent:
        sys.exit(1)
