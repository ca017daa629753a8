"""Logging: readable lines or JSON on standard error, each with the process's role. It never blocks and never raises."""

import atexit
import io
import logging
import os
import sys
from functools import cache
from typing import TextIO

from tokenbus_common.imports import hidden_module
from tokenbus_common.log_stream import LogStream
from tokenbus_common.settings import ProcessSettings

with hidden_module("rich"):  # structlog would import it for tracebacks, which costs every process 0.1 s.
    import structlog
    from structlog.typing import EventDict, Processor

STDOUT_FILENO = 1

log: structlog.stdlib.BoundLogger = structlog.get_logger()

_open_streams: list[LogStream] = []


class _StreamLogger:
    """Takes structlog's rendered lines. Its own WriteLogger holds a lock, on which a signal handler could deadlock."""

    def msg(self, line: str) -> None:
        stderr_stream().write(_encode_line(line))

    debug = info = warning = error = critical = msg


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
        logger_factory=lambda *_: _StreamLogger(),
    )

    library_handler = logging.StreamHandler(as_text(stderr_stream()))
    library_handler.setFormatter(structlog.stdlib.ProcessorFormatter(foreign_pre_chain=processors, processor=renderer))
    logging.basicConfig(handlers=[library_handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


@cache
def stderr_stream() -> LogStream:
    return _open_stream(LogStream(_descriptor_of(sys.__stderr__), _describe_loss))


@cache
def stdout_stream() -> LogStream:
    return _open_stream(LogStream(_descriptor_of(sys.__stdout__)))


def as_text(stream: LogStream) -> TextIO:
    """A text file that passes whole lines to `stream`."""
    return io.TextIOWrapper(stream, encoding="utf-8", errors="backslashreplace", line_buffering=True)


@atexit.register
def flush_logs() -> None:
    """Give the buffered lines a short time to go out. `os._exit` needs this call first."""
    for stream in _open_streams:
        stream.drain()


def _open_stream(stream: LogStream) -> LogStream:
    _open_streams.append(stream)
    return stream


def _descriptor_of(file: TextIO | None) -> int:
    """`file` is None if the process started with that descriptor closed. Its number may be a socket's by now."""
    return file.fileno() if file else os.open(os.devnull, os.O_WRONLY)


def _describe_loss(num_lines: int) -> bytes:
    """A line in the log's format, whatever the log's level."""
    formatter = structlog.wrap_logger(structlog.ReturnLogger(), wrapper_class=structlog.make_filtering_bound_logger(0))
    return _encode_line(formatter.warning("the log could not be written, and lines were dropped", lines=num_lines))


def _encode_line(line: str) -> bytes:
    return f"{line}\n".encode(errors="backslashreplace")


def _renderer(settings: ProcessSettings) -> Processor:
    if settings.json_output:
        return structlog.processors.JSONRenderer()
    # Standard output is still the terminal when a supervisor relays standard error through a pipe.
    on_terminal = os.isatty(STDOUT_FILENO)
    return structlog.dev.ConsoleRenderer(
        colors=on_terminal, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
    )
