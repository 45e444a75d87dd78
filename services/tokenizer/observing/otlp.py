"""The tracer that exports over OTLP, from a thread with a bounded queue that drops when full."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opentelemetry import trace as api
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outrider import __version__
from outrider.errors import UserError
from outrider.protocol.base import TraceContext
from outrider.protocol.control import Role
from outrider.protocol.settings import OtlpExport
from outrider.tokenizer.observing.tracers import ROOT_NAME, Span, Trace, callers_context

CLOSING_S = 1.5  # The launcher waits little longer.


@dataclass(frozen=True, slots=True)
class _OtlpTrace:
    context: TraceContext
    sampled: bool
    root: api.Span
    tracers: Mapping[Role, api.Tracer]

    def export(self, spans: Sequence[Span], error: str) -> None:
        made = [self.root]
        for span in spans[1:]:
            parent = api.set_span_in_context(made[span.parent])
            made.append(
                self.tracers[span.role].start_span(
                    span.name, parent, attributes=span.attributes, start_time=1000 * span.start_us
                )
            )
            made[-1].end(1000 * span.end_us)
        self.root.set_attributes(spans[0].attributes)
        if error:
            self.root.set_status(api.StatusCode.ERROR, error)
        self.root.end(1000 * spans[0].end_us)


class OtlpTracer:
    def __init__(self, export: OtlpExport) -> None:
        logging.getLogger("opentelemetry.util.re").addFilter(_without_headers)
        # With no sampler, the SDK goes by OTEL_TRACES_SAMPLER.
        sampler = ParentBasedTraceIdRatio(export.sample_ratio) if export.sample_ratio < 1 else None
        self._tracers: dict[Role, api.Tracer] = {}
        try:
            self._processor = BatchSpanProcessor(_exporter(export))
            for role in Role:
                names = {"service.name": f"{export.service_name}-{role}"}
                provider = TracerProvider(
                    sampler if role is Role.TOKENIZER else ALWAYS_ON,
                    Resource.create({**names, "service.version": __version__}),
                    shutdown_on_exit=False,
                )
                provider.add_span_processor(self._processor)
                self._tracers[role] = provider.get_tracer("outrider", __version__)
        except (ValueError, OSError) as error:
            raise UserError(f"an OTEL_* variable is wrong: {error}") from None

    def begin(self, headers: Mapping[str, str], start_us: int) -> Trace:
        root = self._tracers[Role.TOKENIZER].start_span(
            ROOT_NAME, callers_context(headers), api.SpanKind.SERVER, start_time=1000 * start_us
        )
        context: TraceContext = {}
        TraceContextTextMapPropagator().inject(context, api.set_span_in_context(root))
        return _OtlpTrace(context, root.is_recording(), root, self._tracers)

    def close(self) -> None:
        """It sends what is queued, but a dead collector must not hold up the exit."""
        closing = threading.Thread(target=self._processor.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSING_S)


def _exporter(export: OtlpExport) -> SpanExporter:
    if export.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(export.endpoint, export.endpoint.startswith("http:"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(export.endpoint)


def _without_headers(record: logging.LogRecord) -> bool:
    """The SDK would quote a malformed header, which is likely to hold a token."""
    record.msg, record.args = "An entry of OTEL_EXPORTER_OTLP_HEADERS is not NAME=VALUE", ()
    return True
