"""What every long-running process does first, be it a supervisor or a service."""

import sys

from tokenbus_common.logs import as_text, configure_logging, stderr_stream
from tokenbus_common.settings import ProcessSettings


def set_up_process(role: str, settings: ProcessSettings) -> None:
    configure_logging(role, settings)
    sys.stderr = as_text(stderr_stream())  # tracebacks and progress bars must not block or raise either
