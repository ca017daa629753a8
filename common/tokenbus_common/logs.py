"""Logging: readable lines or JSON on standard error, each with the process's role."""

import logging
import os
import sys

import structlog
from structlog.typing import EventDict, Processor

from tokenbus_common.settings import ProcessSettings

STDOUT_FILENO = 1

log: structlog.stdlib.BoundLogger = structlog.get_logger()


def configure_logging(role: str, settings: ProcessSettings) -> None:
    """Set the format and level of `log`, and give the warnings of libraries the same format."""

    def add_role(_logger: object, _method: str, event: EventDict) -> EventDict:
        return {"role": role, **event}

    time_format = "iso" if settings.json_output else "%H:%M:%S"
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(time_format, utc=settings.json_output),
        add_role,
        structlog.processors.format_exc_info,  # a plain traceback, as the rich one shows locals, and so prompts
    ]
    renderer = _renderer(settings)
    structlog.configure(
        processors=[*processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )

    library_handler = logging.StreamHandler()
    library_handler.setFormatter(structlog.stdlib.ProcessorFormatter(foreign_pre_chain=processors, processor=renderer))
    logging.basicConfig(handlers=[library_handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def _renderer(settings: ProcessSettings) -> Processor:
    if settings.json_output:
        return structlog.processors.JSONRenderer()
    # Standard output is still the terminal when a supervisor relays standard error through a pipe.
    on_terminal = os.isatty(STDOUT_FILENO)
    return structlog.dev.ConsoleRenderer(
        colors=on_terminal, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
    )
