"""What every long-running process does first, be it a supervisor or a service."""

import signal
import sys

from tokenbus_common.logs import as_text, configure_logging, log, stderr_stream
from tokenbus_common.settings import ProcessSettings


def set_up_process(role: str, settings: ProcessSettings) -> None:
    configure_logging(role, settings)
    sys.stderr = as_text(stderr_stream())  # tracebacks and progress bars must not block or raise either
    signal.signal(signal.SIGHUP, _log_hangup)
    signal.siginterrupt(signal.SIGHUP, False)  # a system call in native code resumes instead of failing


def _log_hangup(_signum: int, _frame: object) -> None:
    log.warning("ignoring SIGHUP; SIGTERM or SIGINT stops this process")
