import signal
import time

import pytest
from certificates import Authority
from redis import Redis
from services import RedisServer

from baton.config import RedisConfig
from baton.registry import Entry, Membership, MemoryRegistry, Order, RedisRegistry, RegistryError
from router.directory import Directory
from router.meter import Meter

MEMBERSHIP = Membership(version=3, entries=[Entry(id="decode-0", kind="decode", address="127.0.0.1:1")])


@pytest.fixture
def server():
    with RedisServer("sesame") as server:
        yield server


@pytest.fixture
async def connect(server):
    opened = []

    def connect(cluster_id="a", key=b"key", url=server.url):
        opened.append(RedisRegistry(RedisConfig(url=url), cluster_id, key))
        return opened[-1]

    yield connect
    for registry in opened:
        await registry.aclose()


@pytest.mark.parametrize("shared", [False, True])
async def test_it_keeps_the_membership_and_the_orders_in_order(connect, shared):
    registry = connect() if shared else MemoryRegistry()
    assert (await registry.membership(), await registry.orders()) == (None, [])
    orders = [Order(drain="decode-0"), Order(replicas={"decode": 3}), Order(replicas={"decode": 2})]
    await registry.publish(MEMBERSHIP)
    for order in orders:
        await registry.submit(order)
    await registry.remove(orders.pop(0))
    assert (await registry.membership(), await registry.orders()) == (MEMBERSHIP, orders)


async def test_clusters_share_a_server_and_nothing_else(connect):
    await connect("a").publish(MEMBERSHIP)
    assert await connect("b").membership() is None


async def test_what_is_written_without_the_key_is_ignored(connect, server):
    stranger = connect(key=b"another")
    await stranger.publish(MEMBERSHIP)
    await stranger.submit(Order(drain="decode-0"))
    with Redis.from_url(server.url) as redis:
        redis.rpush("baton:a:orders", "not an order")
    assert (await connect().membership(), await connect().orders()) == (None, [])


async def test_a_wrong_password_is_not_repeated(connect, server):
    with pytest.raises(RegistryError, match="password") as error:
        await connect(url=server.url.replace("sesame", "barley")).membership()
    assert "barley" not in str(error.value)


async def test_over_tls_the_server_must_be_trusted_and_have_its_name(connect, tmp_path):
    authority = Authority(tmp_path, "authority")
    with RedisServer("sesame", tls=authority.issue("redis")) as server:
        trusting = f"{server.url}?ssl_ca_certs={authority.file}"
        await connect(url=trusting).publish(MEMBERSHIP)
        assert await connect(url=trusting).membership() == MEMBERSHIP
        for url in (server.url, trusting.replace("127.0.0.1", "localhost")):
            with pytest.raises(RegistryError, match="certificate verify failed"):
                await connect(url=url).membership()


async def test_a_frozen_server_fails_a_call_within_seconds(connect, server):
    registry = connect()
    await registry.membership()
    server.process.send_signal(signal.SIGSTOP)
    began_s = time.monotonic()
    with pytest.raises(RegistryError, match="Timeout"):
        await registry.submit(Order(drain="decode-0"))
    assert time.monotonic() - began_s < 6


async def test_routers_keep_their_membership_and_refill_an_empty_server(connect, server):
    supervised, other = (Directory(connect(), lambda: None, Meter()) for _ in range(2))
    supervised.hear_supervisor(MEMBERSHIP)
    await supervised.sync()
    await other.sync()
    server.kill()
    with pytest.raises(RegistryError):
        await other.sync()
    server.start()
    await other.sync()
    assert other.membership == await connect().membership() == MEMBERSHIP


async def test_an_order_outlives_its_router_until_it_is_obeyed(connect):
    asked, other = (Directory(connect(), lambda: None, Meter()) for _ in range(2))
    await asked.submit(order := Order(drain="decode-0"))
    await other.sync()
    assert other.orders == [order]
    other.hear_supervisor(Membership(version=1, obeyed=[order.id]))
    await other.sync()
    assert await connect().orders() == []
