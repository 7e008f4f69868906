"""The order in which waiting streams start. No I/O, no clock.

Streams that were admitted before go first. Then by priority; then the tenant that has been served
least for its weight; then by arrival, with a handicap for length that bounds how long any prompt can
be overtaken. Long and short prompts wait in separate lanes, so that either can pass the other.
"""

import bisect
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any

from sortedcontainers import SortedList

from baton.config import RouterConfig
from router.stream import Stream

# A prompt counts as arriving one second later for each this many tokens.
HANDICAP_TOKENS_PER_S = 20_000
MAX_IDLE_TENANTS = 4096
LANES = (False, True)
# Those in this lane count towards the limits, but never come first.
ASIDE = 2

Entry = tuple[Any, ...]


@dataclass(slots=True)
class _Tenant:
    served: float
    count: int = 0
    tokens: int = 0
    lanes: defaultdict[int, SortedList] = field(default_factory=lambda: defaultdict(SortedList))
    # What it has listed for each lane: its first entry there, with how much it has been served.
    heads: list[Entry] = field(default_factory=lambda: [(), ()])


class FairQueue:
    def __init__(self, config: RouterConfig) -> None:
        self._config, self._weights = config, config.tenant_weights
        self._tenants: dict[str, _Tenant] = {}
        # What tenants with nothing waiting have been served, so that a pause does not clear a debt.
        self._idle = OrderedDict[str, float]()
        # How far service has come. No tenant saves up a claim behind this.
        self._served = 0.0
        self._heads: tuple[list[Entry], list[Entry]] = ([], [])
        self._entries: dict[Stream, tuple[int, Entry]] = {}
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._entries)

    def has_room(self, name: str, count: int) -> bool:
        """A tenant with less than an equal part of a full queue may still join, up to twice the limits."""
        fill = self._fill(len(self) + count, self.tokens)
        if not 1 < fill <= 2:
            return fill <= 1
        tenant = self._tenants.get(name)
        own = self._fill(tenant.count, tenant.tokens) if tenant else 0
        return own * len(self._tenants) < self._fill(len(self), self.tokens)

    def push(self, stream: Stream, lane: int) -> None:
        if (tenant := self._tenants.get(stream.tenant)) is None:
            tenant = self._tenants[stream.tenant] = _Tenant(
                max(self._served, self._idle.pop(stream.tenant, 0))
            )
        due_s = stream.arrival_s + stream.prefill_tokens / HANDICAP_TOKENS_PER_S
        entry = (not stream.admitted, stream.priority, due_s, stream.id, stream)
        self._entries[stream] = (lane, entry)
        tenant.count += 1
        tenant.tokens += stream.tokens
        self.tokens += stream.tokens
        tenant.lanes[lane].add(entry)
        if tenant.lanes[lane][0] is entry:
            self._relist(tenant)

    def first(self, lanes: list[bool]) -> tuple[Stream, bool] | None:
        """The next stream of these lanes, and its lane."""
        heads = [(self._heads[lane][0], lane) for lane in lanes if self._heads[lane]]
        if not heads:
            return None
        head, lane = min(heads)
        return head[-1], lane

    def remove(self, stream: Stream, charge: bool = False) -> None:
        """With `charge`, its prompt counts against its tenant."""
        number, entry = self._entries.pop(stream)
        tenant = self._tenants[stream.tenant]
        if (lane := tenant.lanes[number])[0] is entry:  # As nearly always, and it saves a search.
            lane.pop(0)
        else:
            lane.remove(entry)
        tenant.count -= 1
        tenant.tokens -= stream.tokens
        self.tokens -= stream.tokens
        if charge:
            self._served = max(self._served, tenant.served)
            tenant.served = self._served + stream.tokens / self._weights.get(stream.tenant, 1)
        self._relist(tenant)
        if not tenant.count:
            self._remember(stream.tenant, self._tenants.pop(stream.tenant).served)

    def charge(self, name: str, tokens: int) -> None:
        """Count output against a tenant. Prompts are counted when they start."""
        cost = tokens / self._weights.get(name, 1)
        if tenant := self._tenants.get(name):
            tenant.served += cost
            self._relist(tenant)
        else:
            self._remember(name, max(self._served, self._idle.pop(name, 0)) + cost)

    def _fill(self, count: int, tokens: int) -> float:
        return max(count / self._config.max_queued_requests, tokens / self._config.max_queued_tokens)

    def _remember(self, name: str, served: float) -> None:
        self._idle[name] = served
        if len(self._idle) > MAX_IDLE_TENANTS:
            self._idle.popitem(last=False)

    def _relist(self, tenant: _Tenant) -> None:
        for long in LANES:
            heads, lane = self._heads[long], tenant.lanes[long]
            if head := tenant.heads[long]:
                del heads[bisect.bisect_left(heads, head)]
            tenant.heads[long] = ()
            if lane:
                is_new, priority, *rest = lane[0]
                tenant.heads[long] = (is_new, priority, tenant.served, *rest)
                bisect.insort(heads, tenant.heads[long])
