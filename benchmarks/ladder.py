"""Ever heavier loads, until one passes the latency limits."""

import time
from collections.abc import Awaitable, Callable, Mapping

from measures import Figures, Trace, percentile
from report import Result
from sending import counting, per_request, require_complete
from system import System

# Sends its requests, and adds their traces.
Load = Callable[[list[Trace]], Awaitable[object]]
_BEST = "requests/s within the limits"


async def climb(system: System, loads: Mapping[str, Load], result: Result, prefix: str = "") -> None:
    most_wait_s, most_gap_s = system.rig.profile.limits_s
    result.figures[prefix + _BEST] = 0
    for label, load in loads.items():
        traces: list[Trace] = []
        costs: Figures = {}
        async with counting(system, traces, costs, result):
            began_s = time.perf_counter()
            await load(traces)
            rate = len(traces) / (time.perf_counter() - began_s)
        require_complete(traces)
        wait_s = percentile([trace.tokens_s[1] - trace.sent_s for trace in traces], 90) or 0
        gap_s = max((gap_s for trace in traces for gap_s in trace.gaps_s[1:]), default=0)
        figures: Figures = {"requests/s": rate, "second token p90, s": wait_s, "worst gap after it, s": gap_s}
        figures |= per_request(costs, len(traces))
        result.figures |= {f"{prefix}{label}: {name}": value for name, value in figures.items()}
        if wait_s > most_wait_s or gap_s > most_gap_s:
            return
        result.figures[prefix + _BEST] = rate
