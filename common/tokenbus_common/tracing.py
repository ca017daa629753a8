"""One OpenTelemetry trace for each request. Its context travels between the services as a W3C traceparent."""

from typing import TYPE_CHECKING

from tokenbus_common.settings import SharedSettings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_provider: "TracerProvider | None" = None


def configure_tracing(role: str, settings: SharedSettings) -> None:
    global _provider
    if settings.otlp_endpoint and _provider is None:  # a server that does not trace saves the imports
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        url = settings.otlp_endpoint.removesuffix("/").removesuffix("/v1/traces") + "/v1/traces"
        resource = Resource.create({"service.name": settings.otlp_service_name, "tokenbus.role": role})
        _provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=2), schedule_delay_millis=1000))


def flush_traces() -> None:
    if _provider:
        _provider.shutdown()


class Span:
    """Does nothing unless tracing is on. A malformed parent starts a new trace."""

    def __init__(self, name: str, parent: str | None) -> None:
        self.traceparent: str | None = None  # for its children
        self._span = None
        if _provider:
            from opentelemetry.trace import set_span_in_context
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator, carrier = TraceContextTextMapPropagator(), {"traceparent": parent or ""}
            self._span = _provider.get_tracer("tokenbus").start_span(name, propagator.extract(carrier))
            propagator.inject(carrier, set_span_in_context(self._span))
            self.traceparent = carrier["traceparent"]

    def end(self, error: str | None = None, **attributes: str | int) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes({f"tokenbus.{name}": value for name, value in attributes.items()})
            if error:
                self._span.set_status(StatusCode.ERROR, error)
            self._span.end()
            self._span = None
