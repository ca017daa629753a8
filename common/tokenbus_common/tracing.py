"""One OpenTelemetry trace for each request. Its context travels between the services as a W3C traceparent.

OpenTelemetry is imported inside the functions, so a server that does not trace never pays for the import.
"""

import os
import re
from functools import cache
from typing import TYPE_CHECKING

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.settings import SharedSettings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

TRACES_PATH = "/v1/traces"
PROTOCOL = "http/protobuf"
EXPORT_TIMEOUT_MS = 2000
EXPORT_INTERVAL_MS = 1000

Attributes = dict[str, str | int | float | list[str]]

_provider: "TracerProvider | None" = None


def configure_tracing(role: str, settings: SharedSettings) -> None:
    """Turn tracing on if --otlp-endpoint or a standard variable asks for it. Once it is on, it stays as it is."""
    global _provider
    if _provider is not None or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return
    url = _traces_url(settings.otlp_endpoint) if settings.otlp_endpoint else _url_from_variables()
    if url is None:
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    protocol = _exporter_variable("PROTOCOL") or PROTOCOL
    if protocol != PROTOCOL:
        log.warning(f"OTEL_EXPORTER_OTLP_PROTOCOL is not served; traces go out as {PROTOCOL}", protocol=protocol)
    attributes = {"tokenbus.role": role}
    is_named_by_flag = settings.otlp_service_name != SharedSettings().otlp_service_name
    if is_named_by_flag or "service.name" not in OTELResourceDetector().detect().attributes:
        attributes["service.name"] = settings.otlp_service_name

    # The library itself reads the variables for headers, certificates, compression, resource, sampler and batches.
    exporter = OTLPSpanExporter(url, timeout=_export_timeout_seconds())
    interval_ms = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else EXPORT_INTERVAL_MS
    try:
        processor = BatchSpanProcessor(exporter, schedule_delay_millis=interval_ms)
    except ValueError as error:
        raise FatalError(f"the OTEL_BSP_* variables are wrong: {error}") from None
    _provider = TracerProvider(resource=Resource.create(attributes), shutdown_on_exit=False)
    _provider.add_span_processor(processor)


def _traces_url(base_url: str) -> str:
    return base_url.removesuffix("/").removesuffix(TRACES_PATH) + TRACES_PATH


@cache  # so that a process warns once, however often it joins a bus
def _url_from_variables() -> str | None:
    base_url = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "").strip()
    url = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip() or (base_url and _traces_url(base_url))
    exporters = {name.strip() for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")}
    if unserved := exporters - {"otlp", "none"}:
        log.warning("OTEL_TRACES_EXPORTER may be only otlp or none", ignored=sorted(unserved))
    if not url or "otlp" not in exporters:
        return None
    if not url.startswith(("http://", "https://")):
        log.warning("OTEL_EXPORTER_OTLP_ENDPOINT is no http:// or https:// address, so tracing is off")
        return None
    return url


def _exporter_variable(name: str) -> str:
    """The variable for traces, or else the one for all signals."""
    value = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return value.strip()


def _export_timeout_seconds() -> float:
    """The standard gives the variable in milliseconds, whereas the library would read it as seconds."""
    text = _exporter_variable("TIMEOUT") or str(EXPORT_TIMEOUT_MS)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        log.warning("OTEL_EXPORTER_OTLP_TIMEOUT is no number of milliseconds, and is ignored", value=text)
        return EXPORT_TIMEOUT_MS / 1000
    return int(text) / 1000


def flush_traces() -> None:
    """Export the remaining spans before the process ends."""
    if _provider:
        _provider.shutdown()


class Span:
    """A span that starts when it is made, and does nothing unless tracing is on.

    `parent` is a traceparent. If that is missing or malformed, the span starts a new trace.
    """

    def __init__(self, name: str, parent: str | None) -> None:
        self.traceparent: str | None = None  # the `parent` to give to this span's children
        self._span = None
        if _provider is None:
            return
        from opentelemetry.trace import set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator = TraceContextTextMapPropagator()
        carrier = {"traceparent": parent or ""}
        self._span = _provider.get_tracer("tokenbus").start_span(name, propagator.extract(carrier))
        propagator.inject(carrier, set_span_in_context(self._span))
        self.traceparent = carrier["traceparent"]

    @property
    def is_recording(self) -> bool:
        return self._span is not None and self._span.is_recording()

    def set_attributes(self, attributes: Attributes) -> None:
        """These keep their names, whereas those of `end` get the prefix `tokenbus.`."""
        if self._span is not None:
            self._span.set_attributes(attributes)

    def end(self, error: str | None = None, **attributes: str | int) -> None:
        """Only the first call counts."""
        if self._span is None:
            return
        from opentelemetry.trace import StatusCode

        self._span.set_attributes({f"tokenbus.{name}": value for name, value in attributes.items()})
        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end()
        self._span = None
