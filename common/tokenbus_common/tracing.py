"""One OpenTelemetry trace for each request. Its context travels between the services as a W3C traceparent.

OpenTelemetry is imported inside the functions, so a server that does not trace never pays for the import.
"""

from typing import TYPE_CHECKING

from tokenbus_common.settings import SharedSettings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

TRACES_PATH = "/v1/traces"
EXPORT_TIMEOUT_SECONDS = 2
EXPORT_INTERVAL_MS = 1000

_provider: "TracerProvider | None" = None


def configure_tracing(role: str, settings: SharedSettings) -> None:
    """Turn tracing on if --otlp-endpoint is set. Once it is on, further calls change nothing."""
    global _provider
    if not settings.otlp_endpoint or _provider is not None:
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    base_url = settings.otlp_endpoint.removesuffix("/").removesuffix(TRACES_PATH)
    exporter = OTLPSpanExporter(base_url + TRACES_PATH, timeout=EXPORT_TIMEOUT_SECONDS)
    resource = Resource.create({"service.name": settings.otlp_service_name, "tokenbus.role": role})
    _provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    _provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=EXPORT_INTERVAL_MS))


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
