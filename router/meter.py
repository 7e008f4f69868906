"""What each tenant has used, and how much of its quota is left.

Every router keeps a whole copy of each tenant's buckets, so a call waits for nobody. It charges its own
calls at once, and those of the other routers when their ledgers arrive. What slips through in between
is owed, and paid back before the tenant's next call.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping

from baton.config import AccessConfig
from baton.registry import Ledger, Use
from router.figures import Figures
from router.keys import Tenant
from router.stream import Stream

# A router whose ledger is older than this is dead or cut off.
STALE_S = 5
# Without keys, clients make up names. Those past this many share one account.
MAX_NAMED_TENANTS = 1000
OTHERS = "(others)"
_NO_QUOTA, _NO_USE = Tenant(), Use()

Clock = Callable[[], float]


class Bucket:
    """Holds a minute's quota, and refills evenly. A charge may overdraw it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._per_minute, self._spent, self._at_s = 0, 0.0, clock()

    def limit(self, per_minute: int | None) -> None:
        self._spent, self._per_minute = self.spent(), per_minute or 0

    def spent(self) -> float:
        then_s, self._at_s = self._at_s, self._clock()
        self._spent = self._aged(self._spent, self._at_s - then_s)
        return self._spent

    def charge(self, amount: int) -> None:
        self._spent = self.spent() + amount

    def catch_up(self, spent: float, at_s: float) -> None:
        """With another copy, as it was at that time."""
        self._spent = max(self.spent(), self._aged(spent, self._at_s - at_s))

    def wait_s(self) -> int:
        """Until it holds one unit."""
        lack = round(self.spent() + 1 - self._per_minute, 6)
        return math.ceil(lack * 60 / self._per_minute) if self._per_minute and lack > 0 else 0

    def _aged(self, spent: float, seconds: float) -> float:
        return max(spent - max(seconds, 0) * self._per_minute / 60, 0) if self._per_minute else 0


class Account:
    """One tenant's. The totals are of this router's calls, and the buckets of all."""

    def __init__(self, clock: Clock) -> None:
        self.quota = _NO_QUOTA
        self.requests, self.tokens = Bucket(clock), Bucket(clock)
        # Each with the length of output that has been charged.
        self.streams: dict[Stream, int] = {}
        self.streams_elsewhere = 0
        self.refusals = self._requests = self._prompt_tokens = self._completion_tokens = 0

    def limit(self, quota: Tenant) -> None:
        self.quota = quota
        self.requests.limit(quota.requests_per_minute)
        self.tokens.limit(quota.tokens_per_minute)

    def charge(self, requests: int = 0, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        self._requests += requests
        self._prompt_tokens += prompt_tokens
        self._completion_tokens += completion_tokens
        self.requests.charge(requests)
        self.tokens.charge(prompt_tokens + completion_tokens)

    def open(self, stream: Stream, prompt_tokens: int) -> None:
        self.streams[stream] = len(stream.output)
        self.charge(prompt_tokens=prompt_tokens)

    def close(self, stream: Stream) -> None:
        self.charge(completion_tokens=len(stream.output) - self.streams.pop(stream))

    def settle(self) -> Use:
        """Charges what the open streams have produced since the last time."""
        if charged := self.streams:
            self.streams = {stream: len(stream.output) for stream in charged}
            self.charge(completion_tokens=sum(self.streams.values()) - sum(charged.values()))
        totals = self._requests, self._prompt_tokens, self._completion_tokens, self.refusals
        return Use(*totals, len(self.streams), self.requests.spent(), self.tokens.spent())

    def inherit(self, use: Use) -> None:
        self._requests, self._prompt_tokens, self._completion_tokens, self.refusals = use[:4]


class Meter:
    """A router's. One that takes over a `seat` carries on the ledger of the last router there."""

    def __init__(
        self, max_streams: int = AccessConfig().max_streams, seat: int = 0, clock: Clock = time.time
    ) -> None:
        self.max_streams, self.figures = max_streams, Figures()
        self._seat, self._clock = seat, clock
        self._quotas: Mapping[str, Tenant] = {}
        self._accounts: dict[str, Account] = {}
        self._ledgers: dict[int, Ledger] = {}
        self._is_open = False

    def limit(self, quotas: Mapping[str, Tenant]) -> None:
        self._quotas = quotas
        for name, account in self._accounts.items():
            account.limit(quotas.get(name, account.quota))

    def open(self) -> None:
        """From now on this seat's ledger is ours to write."""
        self._is_open = True

    def account(self, tenant: str) -> Account:
        if account := self._accounts.get(tenant):
            return account
        is_full = tenant not in self._quotas and len(self._accounts) >= MAX_NAMED_TENANTS
        return self._account(OTHERS if is_full else tenant)

    def write(self) -> Ledger | None:
        """Brings the accounts up to date. Call it at least once a second."""
        if not self._is_open:
            return None
        tenants = {name: account.settle() for name, account in self._accounts.items()}
        ledger = Ledger.model_construct(seat=self._seat, at_s=self._clock(), tenants=tenants)
        self.figures.write(ledger)
        self._ledgers[self._seat] = ledger
        return ledger

    def read(self, ledgers: Iterable[Ledger]) -> None:
        """They may come late, twice or never."""
        for ledger in ledgers:
            last, is_ours = self._ledgers.get(ledger.seat), ledger.seat == self._seat
            if (last and last.at_s >= ledger.at_s) or (is_ours and self._is_open):
                continue
            self._ledgers[ledger.seat] = ledger
            self.figures.read(ledger, is_ours, self._is_open)
            for name, use in ledger.tenants.items():
                account = self._account(name)
                if is_ours:
                    account.inherit(use)
                if last and not is_ours and ledger.at_s - last.at_s < STALE_S:
                    before = last.tenants.get(name, _NO_USE)
                    account.requests.charge(max(use.requests - before.requests, 0))
                    account.tokens.charge(max(use.tokens - before.tokens, 0))
                else:  # What was used over a long silence has mostly been paid for.
                    account.requests.catch_up(use.requests_spent, ledger.at_s)
                    account.tokens.catch_up(use.tokens_spent, ledger.at_s)
        since_s = self._clock() - STALE_S
        live = [one for one in self._ledgers.values() if one.seat != self._seat and one.at_s > since_s]
        for name, account in self._accounts.items():
            account.streams_elsewhere = sum(ledger.tenants.get(name, _NO_USE).streams for ledger in live)

    def totals(self) -> dict[str, Use]:
        """Of the whole cluster."""
        self.write()
        totals = {}
        for name, account in self._accounts.items():
            uses = [_NO_USE, *(ledger.tenants.get(name, _NO_USE) for ledger in self._ledgers.values())]
            total = Use._make(map(sum, zip(*uses, strict=True)))
            totals[name] = total._replace(streams=len(account.streams) + account.streams_elsewhere)
        return totals

    def _account(self, name: str) -> Account:
        if name not in self._accounts:
            self._accounts[name] = Account(self._clock)
            self._accounts[name].limit(self._quotas.get(name, _NO_QUOTA))
        return self._accounts[name]
