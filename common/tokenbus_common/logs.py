"""How a process logs: readable lines or JSON on standard error, each with the process's role."""

import logging
import os
import sys

import structlog
from structlog.typing import EventDict, Processor

from tokenbus_common.settings import ProcessSettings

log: structlog.stdlib.BoundLogger = structlog.get_logger()


def configure_logging(role: str, settings: ProcessSettings) -> None:
    def add_role(_logger: object, _method: str, event: EventDict) -> EventDict:
        return {"role": role, **event}

    steps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso" if settings.json_output else "%H:%M:%S", utc=settings.json_output),
        add_role,
        structlog.processors.format_exc_info,  # a plain traceback: the rich one shows locals, and so prompts
        structlog.processors.JSONRenderer()
        if settings.json_output
        # Standard output is the terminal even where a supervisor relays standard error.
        else structlog.dev.ConsoleRenderer(
            colors=os.isatty(1), sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        ),
    ]
    structlog.configure(
        processors=steps,
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(structlog.stdlib.ProcessorFormatter(foreign_pre_chain=steps[:-1], processor=steps[-1]))
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
