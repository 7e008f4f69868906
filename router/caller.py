"""Who is making the present call, and what they may do."""

from contextvars import ContextVar
from functools import cached_property

from router.keys import MAX_TENANT_BYTES
from router.meter import Account, Meter
from router.stream import Stream


class AccessError(Exception):
    """The caller may not do this, or not now. `status` and `code` are those of OpenAI's API."""

    def __init__(self, message: str, status: int, code: str, retry_after_s: int = 0) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after_s = status, code, retry_after_s


class Caller:
    """Lasts for one call. `tenant` is that of its key. Without keys, callers name their own."""

    def __init__(self, meter: Meter, tenant: str = "") -> None:
        self.tenant, self._has_key = tenant, bool(tenant)
        self.traceparent = ""
        self._meter = meter
        self._is_counted = self._has_opened = False

    @cached_property
    def _account(self) -> Account:
        return self._meter.account(self.tenant)

    def name_tenant(self, name: str) -> None:
        """Before any other method."""
        if len(name.encode()) > MAX_TENANT_BYTES:
            problem = f"a tenant's name may have at most {MAX_TENANT_BYTES} bytes"
            raise AccessError(problem, 400, "invalid_tenant")
        if not self._has_key:
            self.tenant = name
        elif name not in ("", self.tenant):
            raise AccessError(f"this key is of the tenant {self.tenant!r}, not {name!r}", 403, "wrong_tenant")

    def priority(self, asked: int) -> int:
        """The priority to queue at. Lower is sooner, and 0 is what a request has that names none."""
        least = self._account.quota.min_priority if self._has_key else asked
        if asked and asked < least:
            problem = f"priority is {asked}, but this key allows {least} or more"
            raise AccessError(problem, 403, "priority_not_allowed")
        return max(asked, least)

    def admit(self, count: int, resumed: bool = False) -> None:
        """Raises unless `count` more streams may open. The first success counts as the call's one request."""
        account = self._account
        quota, most = account.quota, account.quota.max_streams or self._meter.max_streams
        if resumed:  # It was admitted before. Only one resume token used many times over gets this far.
            if len(account.streams) < 2 * most:
                return
        elif count > most:
            raise AccessError(f"n is {count}, but a caller may have {most} streams", 400, "too_many_streams")
        if not self._is_counted and (wait_s := account.requests.wait_s()):
            limit = f"{quota.requests_per_minute} requests a minute"
        elif not self._has_opened and (wait_s := account.tokens.wait_s()):
            limit = f"{quota.tokens_per_minute} tokens a minute"
        elif count and len(account.streams) + account.streams_elsewhere + count > most:
            limit, wait_s = f"{most} open streams", 1
        else:
            account.charge(requests=int(not self._is_counted))
            self._is_counted = True
            return
        account.refusals += 1
        problem = f"this tenant has reached its limit of {limit}; retry in {wait_s} s"
        raise AccessError(problem, 429, "rate_limit_exceeded", wait_s)

    def open(self, stream: Stream, prompt_tokens: int) -> None:
        """Charges `prompt_tokens` now, and whatever the stream produces from here on."""
        self._has_opened = True
        self._account.open(stream, prompt_tokens)

    def close(self, stream: Stream) -> None:
        self._account.close(stream)


# Set for every call before it reaches a front door, since vLLM's request path has no such field.
caller = ContextVar[Caller]("caller")
