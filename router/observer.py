"""Times a router's streams, for its metrics and its traces."""

import time
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from opentelemetry.trace import Span, SpanKind, StatusCode

from baton import tracing
from baton.config import TracingConfig
from router.caller import Caller
from router.figures import Figures
from router.orders import Start
from router.stream import Stream

Outcome = Literal["finished", "cancelled", "failed"]
# Streams are looked at on each tick, not on each token, so a shorter gap cannot be told from none.
STALL_S = 0.5


@dataclass(slots=True)
class _Flow:
    first_s: float
    first_tokens: int
    # When it was last seen to have grown, and to what.
    grown_s: float
    tokens: int


class Observer:
    def __init__(self, figures: Figures, config: TracingConfig | None) -> None:
        self._figures = figures
        self._tracer = tracing.make_tracer(config, "router") if config else None
        self._spans: dict[Stream, Span] = {}
        # The streams that have had a token.
        self.flowing: dict[Stream, _Flow] = {}
        self.longest_stall_s = 0.0

    def opened(self, stream: Stream, who: Caller, request_id: str) -> None:
        if self._tracer:
            facts = {"baton.request_id": request_id, "baton.tenant": who.tenant}
            context = tracing.context_of(who.traceparent)
            span = self._spans[stream] = self._tracer.start_span("request", context, SpanKind.SERVER, facts)
            if not context:  # The call's other choices join this trace.
                who.traceparent = tracing.traceparent_of(span)

    def placed(self, order: Start) -> str:
        """Returns the `traceparent` for the worker."""
        stream = order.stream
        if order.worker == stream.prefiller and not stream.output and not stream.failures:
            self._figures.observe("queue", time.monotonic() - stream.arrival_s)
        if not (span := self._spans.get(stream)):
            return ""
        span.add_event("placed", {"baton.worker": order.worker})
        return tracing.traceparent_of(span)

    def first_token(self, stream: Stream) -> None:
        now_s = time.monotonic()
        self.flowing[stream] = _Flow(now_s, len(stream.output), now_s, len(stream.output))
        self._figures.observe("first_token", now_s - stream.arrival_s)
        if span := self._spans.get(stream):
            span.add_event("first token")

    def closed(self, stream: Stream, outcome: Outcome) -> None:
        now_s, tokens = time.monotonic(), len(stream.output)
        self._figures.totals[f"requests/{outcome}"] += 1
        self._figures.observe("request", now_s - stream.arrival_s)
        if flow := self.flowing.pop(stream, None):
            self._end_gap(flow, now_s)
            if tokens > flow.first_tokens:
                self._figures.observe("token_interval", (now_s - flow.first_s) / (tokens - flow.first_tokens))
        if span := self._spans.pop(stream, None):
            usage = {"gen_ai.usage.input_tokens": stream.prompt_tokens, "gen_ai.usage.output_tokens": tokens}
            span.set_attributes({**usage, "baton.outcome": outcome})
            span.set_status(StatusCode.ERROR if outcome == "failed" else StatusCode.UNSET)
            span.end()

    def tick(self, suspended: Container[Stream]) -> None:
        """A stream that is `suspended` waits for its own client."""
        now_s = oldest_s = time.monotonic()
        for stream, flow in self.flowing.items():
            if stream in suspended:
                flow.grown_s = now_s
            elif flow.tokens != len(stream.output):
                self._end_gap(flow, now_s)
                flow.grown_s, flow.tokens = now_s, len(stream.output)
            elif flow.grown_s < oldest_s:
                oldest_s = flow.grown_s
        self.longest_stall_s = now_s - oldest_s

    def _end_gap(self, flow: _Flow, now_s: float) -> None:
        if now_s - flow.grown_s > STALL_S:
            self._figures.observe("stall", now_s - flow.grown_s)
