"""What a client sees of each stream, and the figures made from that. README.md defines them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from workloads import Request


class Spread(NamedTuple):
    median: float
    low: float
    high: float


Figures = dict[str, float | Spread | None]


@dataclass
class Trace:
    """When a request was sent, and when each position of its answer first reached the client."""

    request: Request
    sent_s: float = field(default_factory=time.perf_counter)
    tokens_s: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # as the decoder knows them
    decoder_s: float | None = None  # when the first token that the decoder computed arrived
    error: str | None = None

    @property
    def complete(self) -> bool:
        return len(self.tokens_s) == self.request.output_tokens

    @property
    def should_close(self) -> bool:
        return self.complete and self.request.output_tokens < self.request.max_tokens

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.tokens_s)]

    def add(self, tokens: int, now_s: float) -> None:
        self.tokens_s += [now_s] * min(tokens, self.request.output_tokens - len(self.tokens_s))


def percentile(values: Sequence[float], percent: int) -> float | None:
    """By nearest rank, so that it is always a value that was measured."""
    return sorted(values)[max(-(-len(values) * percent // 100), 1) - 1] if values else None


def spread(values: Sequence[float]) -> Spread | None:
    return Spread(statistics.median(values), min(values), max(values)) if values else None


def latency_figures(traces: Sequence[Trace]) -> Figures:
    """For requests of one length, sent one at a time."""
    done = [trace for trace in traces if trace.complete]

    def milliseconds(seconds: Callable[[Trace], float]) -> Spread | None:
        return spread([seconds(trace) * 1e3 for trace in done])

    return {
        "first token, ms": milliseconds(lambda t: t.tokens_s[0] - t.sent_s),
        "second token, ms": milliseconds(lambda t: t.tokens_s[1] - t.sent_s),
        "hand-off, ms": milliseconds(lambda t: (t.decoder_s or t.tokens_s[1]) - t.tokens_s[0]),
        "first to second token, ms": milliseconds(lambda t: t.gaps_s[0]),
        "decode step, ms": milliseconds(lambda t: statistics.fmean(t.gaps_s[2:])),
    }


def full_batch_step_ms(traces: Sequence[Trace]) -> float | None:
    """The mean gap while every stream was decoding, if there was such a time."""
    start_s, end_s = max(t.tokens_s[2] for t in traces), min(t.tokens_s[-1] for t in traces)
    gaps = [b - a for t in traces for a, b in pairwise(t.tokens_s) if start_s <= a and b <= end_s]
    return statistics.fmean(gaps) * 1e3 if gaps else None


def load_figures(traces: Sequence[Trace], end_s: float) -> Figures:
    """For requests sent at once. A load that ended at `end_s` with streams unfinished is counted to there."""
    done = [trace for trace in traces if trace.complete]
    if len(done) == len(traces):
        end_s = max(trace.tokens_s[-1] for trace in done)
    duration_s = end_s - min(trace.sent_s for trace in traces)
    completion = [trace.tokens_s[-1] - trace.sent_s for trace in done]
    figures: Figures = {
        "requests": len(traces),
        "finished": len(done),
        "duration, s": duration_s,
        "output tokens/s": sum(len(trace.tokens_s) for trace in traces) / duration_s,
        "completion p50, s": percentile(completion, 50),
        "completion p90, s": percentile(completion, 90),
    }
    for position, name in enumerate(("first", "second")):
        waits = [t.tokens_s[position] - t.sent_s for t in traces if len(t.tokens_s) > position]
        for label, percent in (("p50", 50), ("p90", 90), ("max", 100)):
            figures[f"{name} token {label}, s"] = percentile(waits, percent)
    gaps = [_gaps_until(trace, end_s) for trace in traces]
    return figures | {
        "worst gap, s": max((gap for stream in gaps for gap in stream), default=None),
        "worst gap after the second token, s": max((g for stream in gaps for g in stream[1:]), default=None),
    }


def _gaps_until(trace: Trace, end_s: float) -> list[float]:
    """A stream that is still open at the end has been waiting since its last token."""
    still_open = trace.tokens_s and not trace.complete and trace.error is None
    return [*trace.gaps_s, end_s - trace.tokens_s[-1]] if still_open else trace.gaps_s


def estimate_lost_tokens(traces: Sequence[Trace], preemptions: int, checkpoint_tokens: int | None) -> int:
    """What preemptions cost, supposing that they caused the longest gaps after a stream's second token.

    A victim loses its whole context, or what follows the last checkpoint that it has decoded past.
    """
    gaps = [
        (gap_s, len(trace.request.prompt), delivered)
        for trace in traces
        for delivered, gap_s in enumerate(trace.gaps_s[1:], start=2)
    ]
    lost = 0
    for _, prompt, delivered in sorted(gaps, reverse=True)[:preemptions]:
        computed = prompt + delivered - 1
        checkpoint = computed - computed % checkpoint_tokens if checkpoint_tokens else 0
        lost += computed - checkpoint if checkpoint > prompt else computed
    return lost
