"""Logging, spans and metrics. OpenTelemetry costs nothing until the application sets it up."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import metrics, trace

logger = logging.getLogger("redis_saver")
_tracer = trace.get_tracer("redis_saver")
_meter = metrics.get_meter("redis_saver")

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)
_duration = _meter.create_histogram(
    "redis_saver.operation.duration",
    "s",
    "Time of one storage operation, retries included",
    explicit_bucket_boundaries_advisory=_SECONDS,
)
_bytes = _meter.create_counter("redis_saver.bytes", "By", "Payload sent and received")
lock_wait = _meter.create_histogram(
    "redis_saver.lock.wait",
    "s",
    "Time spent asking for a lock",
    explicit_bucket_boundaries_advisory=_SECONDS,
)
conflicts = _meter.create_counter("redis_saver.conflicts", "1", "Calls refused as out of date")
retries = _meter.create_counter("redis_saver.retries", "1", "Commands sent again after a fault")
lost_leases = _meter.create_counter("redis_saver.leases.lost", "1", "Holders that were stopped")

_ORDINARY_OUTCOMES = frozenset({"ok", "wait", "repeat", "missing", "stale", "many_namespaces"})


def is_measuring() -> bool:
    # Until a provider is set, a meter is a proxy whose instruments do nothing.
    return getattr(_meter, "_real_meter", True) is not None


def measure(operation: str, started: float, sent: int, received: int) -> None:
    _duration.record(time.monotonic() - started, {"operation": operation})
    _bytes.add(sent, {"operation": operation, "direction": "sent"})
    _bytes.add(received, {"operation": operation, "direction": "received"})


def start_span(operation: str, attributes: Mapping[str, Any] | None) -> trace.Span | None:
    """The span is not made current: an operation is a generator and shares its caller's context."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None
    span = _tracer.start_span(f"redis_saver.{operation}", kind=trace.SpanKind.CLIENT)
    describe(span, attributes or {})
    return span


def describe(span: trace.Span, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if isinstance(value, str | int | float):
            span.set_attribute(f"redis_saver.{name}", value)


def end_span(span: trace.Span, thread_name: str, outcome: str) -> None:
    describe(span, {"thread_id": thread_name, "outcome": outcome})
    if outcome not in _ORDINARY_OUTCOMES:
        span.set_status(trace.StatusCode.ERROR, outcome)
    span.end()
