"""What the routers count themselves. Their ledgers carry it, so that each can report for all."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from baton.registry import Ledger

# Upper bounds of every histogram's buckets.
BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 900)


class Figures:
    def __init__(self) -> None:
        # Of this router and of those that it has replaced. A histogram is `NAME/BUCKET` and `NAME/sum`.
        self.totals = defaultdict[str, float](float)
        self.gauges: Callable[[], Mapping[str, float]] = dict
        # The totals of the workers that are gone, which a router that comes later has never seen.
        self.retired = Counter[str]()
        self._others: dict[int, Ledger] = {}

    def observe(self, name: str, seconds: float) -> None:
        self.totals[f"{name}/{bisect.bisect_left(BUCKETS_S, seconds)}"] += 1
        self.totals[f"{name}/sum"] += seconds

    def write(self, ledger: Ledger) -> None:
        ledger.totals, ledger.gauges, ledger.retired = (
            dict(self.totals),
            dict(self.gauges()),
            dict(self.retired),
        )

    def read(self, ledger: Ledger, is_predecessors: bool, is_serving: bool) -> None:
        if is_predecessors:
            self.totals.update(ledger.totals)
        else:
            self._others[ledger.seat] = ledger
        if not is_serving:
            self.retired |= Counter(ledger.retired)

    def total(self, name: str) -> float:
        return self.totals.get(name, 0) + sum(ledger.totals.get(name, 0) for ledger in self._others.values())

    def readings(self, name: str, since_s: float) -> list[float]:
        """A gauge, at each router that has been heard since then."""
        live = [ledger.gauges for ledger in self._others.values() if ledger.at_s > since_s]
        return [gauges.get(name, 0) for gauges in (self.gauges(), *live)]
