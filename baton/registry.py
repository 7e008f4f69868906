"""What a cluster's routers share: its members, the operator's orders, and what the tenants have used.

Nothing here is the only copy, so a registry may vanish or come back empty. Entries are signed with
the cluster's key, which stays out of Redis: being able to write there is not enough to add a worker.
"""

import hmac
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel, Field
from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from baton.config import RedisConfig, Role

Kind = Literal[Role, "store", "router"]
State = Literal["starting", "ready", "draining", "dead"]

_TIMEOUT_S = 1
# Routers put back what expires, so only a stopped cluster's entries are lost.
_EXPIRY_S = 3600
_SIGNATURE_BYTES = 32


class Entry(BaseModel):
    """A worker, a store or a router. It has no address until it has started."""

    id: str
    kind: Kind
    state: State = "starting"
    pid: int = 0
    address: str = ""
    http_address: str = ""
    # Of a worker that steps with others: the id of the one that has rank 0, and its own rank.
    group: str = ""
    rank: int = 0


class Membership(BaseModel):
    """The supervisor's view. Of two, the one with the higher version holds."""

    version: int = 0
    entries: list[Entry] = []
    # The replicas for which each pool has GPUs. Empty on the CPU platform.
    max_replicas: dict[Role, int] = {}
    # The latest orders that the supervisor has taken, by id.
    obeyed: list[str] = []

    @property
    def workers(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind in ("prefill", "decode")]


class Order(BaseModel):
    """A worker to drain, or new sizes for pools."""

    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    drain: str | None = None
    replicas: dict[Role, int] = {}


class Use(NamedTuple):
    """One tenant's, at one router."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    refusals: int = 0
    streams: int = 0
    # What its buckets lack, counting every router's calls.
    requests_spent: float = 0
    tokens_spent: float = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Ledger(BaseModel):
    """The totals of a router and of those that it has replaced. Of two for one seat, the later holds."""

    seat: int
    at_s: float
    tenants: dict[str, Use]
    # As in `router.figures`.
    totals: dict[str, float] = {}
    gauges: dict[str, float] = {}
    retired: dict[str, int] = {}


class RegistryError(Exception):
    """Redis cannot be used just now. The message holds no password."""


class Registry(Protocol):
    async def membership(self) -> Membership | None: ...

    async def publish(self, membership: Membership) -> None: ...

    async def orders(self) -> list[Order]:
        """Oldest first."""

    async def submit(self, order: Order) -> None: ...

    async def remove(self, order: Order) -> None: ...

    async def trade(self, ledger: Ledger | None) -> list[Ledger]:
        """Leaves one router's ledger, and returns all."""


class MemoryRegistry:
    """One router's own, where there is no Redis. Routers then hear of each other from the supervisor."""

    def __init__(self) -> None:
        self._membership: Membership | None = None
        self._orders: dict[str, Order] = {}

    async def membership(self) -> Membership | None:
        return self._membership

    async def publish(self, membership: Membership) -> None:
        self._membership = membership

    async def orders(self) -> list[Order]:
        return list(self._orders.values())

    async def submit(self, order: Order) -> None:
        self._orders[order.id] = order

    async def remove(self, order: Order) -> None:
        self._orders.pop(order.id, None)

    async def trade(self, ledger: Ledger | None) -> list[Ledger]:
        return []


class RedisRegistry:
    """Any call may raise `RegistryError`, within seconds. Clusters with different ids can share a server."""

    def __init__(self, config: RedisConfig, cluster_id: str, key: bytes) -> None:
        self._key = key
        self._membership, self._orders = f"baton:{cluster_id}:membership", f"baton:{cluster_id}:orders"
        self._ledgers = f"baton:{cluster_id}:ledgers"
        with _registry_errors():
            self._redis: Any = Redis.from_url(
                config.url.get_secret_value(),
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 1),  # A connection from before a restart fails once.
            )

    async def membership(self) -> Membership | None:
        with _registry_errors():
            return self._verified(Membership, await self._redis.get(self._membership) or b"")

    async def publish(self, membership: Membership) -> None:
        with _registry_errors():
            await self._redis.set(self._membership, self._signed(membership), ex=_EXPIRY_S)

    async def orders(self) -> list[Order]:
        with _registry_errors():
            values = await self._redis.lrange(self._orders, 0, -1)
        return [order for value in values if (order := self._verified(Order, value))]

    async def submit(self, order: Order) -> None:
        with _registry_errors():
            steps = self._redis.pipeline().rpush(self._orders, self._signed(order))
            await steps.expire(self._orders, _EXPIRY_S).execute()

    async def remove(self, order: Order) -> None:
        with _registry_errors():
            await self._redis.lrem(self._orders, 0, self._signed(order))

    async def trade(self, ledger: Ledger | None) -> list[Ledger]:
        with _registry_errors():
            steps = self._redis.pipeline()
            if ledger:
                steps.hset(self._ledgers, ledger.seat, self._signed(ledger)).expire(self._ledgers, _EXPIRY_S)
            *_, values = await steps.hvals(self._ledgers).execute()
        return [one for value in values if (one := self._verified(Ledger, value))]

    async def aclose(self) -> None:
        await self._redis.aclose()

    def _signed(self, value: BaseModel) -> bytes:
        body = value.model_dump_json().encode()
        return self._signature(type(value), body) + body

    def _verified[Model: BaseModel](self, model: type[Model], value: bytes) -> Model | None:
        signature, body = value[:_SIGNATURE_BYTES], value[_SIGNATURE_BYTES:]
        sound = hmac.compare_digest(signature, self._signature(model, body))
        return model.model_validate_json(body) if sound else None

    def _signature(self, model: type[BaseModel], body: bytes) -> bytes:
        return hmac.digest(self._key, f"registry/{model.__name__}/".encode() + body, "sha256")


@contextmanager
def _registry_errors() -> Iterator[None]:
    try:
        yield
    # The last two come from a bad option in the URL's query.
    except (RedisError, OSError, TypeError, ValueError) as error:
        raise RegistryError(f"cannot use Redis: {error}") from None
