"""OpenTelemetry spans. A W3C `traceparent` carries a trace from a client to a router, and on to workers."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.context import Context
from opentelemetry.trace import NoOpTracer, Span, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.config import TracingConfig

_HEADER = "traceparent"
_propagator = TraceContextTextMapPropagator()


def make_tracer(config: TracingConfig | None, service: str) -> Tracer:
    """Spans leave in batches, from a thread of their own. If the collector is away, they are dropped."""
    if not config:
        return NoOpTracer()
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider, export, sampling

    provider = TracerProvider(
        sampling.ParentBasedTraceIdRatio(config.sample), Resource.create({"service.name": f"baton-{service}"})
    )
    exporter = OTLPSpanExporter(config.endpoint)
    provider.add_span_processor(export.BatchSpanProcessor(exporter, schedule_delay_millis=500))
    return provider.get_tracer("baton")


@contextmanager
def span(tracer: Tracer, name: str, parent: Context | None = None, **attributes: str) -> Iterator[None]:
    """An error is noted by its type alone, since its message may quote a request."""
    facts = {f"baton.{key}": value for key, value in attributes.items()}
    with tracer.start_as_current_span(
        name, parent, attributes=facts, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield
        except Exception as error:
            current.set_status(StatusCode.ERROR, type(error).__name__)
            raise


def context_of(traceparent: str) -> Context:
    return _propagator.extract({_HEADER: traceparent})


def traceparent_of(span: Span) -> str:
    headers: dict[str, str] = {}
    _propagator.inject(headers, set_span_in_context(span))
    return headers.get(_HEADER, "")
