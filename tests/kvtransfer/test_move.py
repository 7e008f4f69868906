"""Moves over real NIXL, gRPC and shared memory, between pools of random bytes."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest
from running import eventually

from baton.rpc import internal_port, internal_server
from baton.v1.transfer_pb2 import Block, Cursor, Part
from baton.v1.transfer_pb2_grpc import add_PlaceServiceServicer_to_server
from baton.v1.worker_pb2 import Load, WorkerInfo
from kvtransfer import rank
from kvtransfer.catalog import Catalog
from kvtransfer.errors import DamagedError, MoveError, StoreFullError
from kvtransfer.keepers import Keepers
from kvtransfer.layout import Group, Layout
from kvtransfer.memory import HostMemory
from kvtransfer.move import move
from kvtransfer.names import prefix_name
from kvtransfer.peers import Peers
from kvtransfer.place import PlaceService
from kvtransfer.store import Store
from router.catalogs import Catalogs
from router.index import PrefixIndex

ROW = 8192
LAYOUT = Layout(ROW, (Group(256, 0, ROW), Group(4, 7, 1024)))
STORE_ROWS = 6


class Pool:
    """Both a source and a destination of one snapshot: three body blocks and a window block."""

    peer = ""

    def __init__(self, seed, rows):
        self.bytes = np.random.default_rng(seed).integers(0, 256, (16, ROW), dtype=np.uint8)
        self.rank = rank.LocalRank(HostMemory(self.bytes), LAYOUT)
        self.peers = Peers(self.rank, ROW)
        self.rows, self.pinned, self.committed = rows, True, None
        self.after_offer = lambda: None

    def contents(self):
        return [self.bytes[row].tobytes() for row in self.rows[:3]] + [
            self.bytes[self.rows[3], :1024].tobytes()
        ]

    async def parts(self):
        body = [Block(index=index, row=self.rows[index], name=b"%d" % index) for index in range(3)]
        yield await self.rank.checksum(Part(blocks=body[:2]))
        tail = Part(blocks=[body[2], Block(group=1, index=3, row=self.rows[3])], cursor=Cursor(position=768))
        await self.rank.checksum(tail)
        self.after_offer()
        yield tail

    async def confirm(self):
        if not self.pinned:
            raise MoveError("the pin lapsed")

    async def reject(self):
        pass

    async def claim(self, part):
        return {position: self.rows[block.index] for position, block in enumerate(part.blocks)}

    def landed(self):
        pass

    async def commit(self, cursor):
        self.committed = cursor.position

    async def read(self, address, name="snapshot"):
        async with self.peers.read(address, name) as source:
            await move(source, self, self.rank)

    @asynccontextmanager
    async def saved(self, address, name="snapshot", checkpoint=False, prefix=False):
        async with self.peers.write(address, name, checkpoint, prefix) as destination:
            await move(self, destination, self.rank)
            yield


@pytest.fixture
async def source():
    pool = Pool(1, [2, 3, 9, 5])

    @asynccontextmanager
    async def pin(name, known_tokens):
        yield pool

    async def serve(server):
        add_PlaceServiceServicer_to_server(PlaceService(pool.rank.region, pin, Catalog()), server)
        await server.start()
        pool.server = server

    server, pool.address = internal_server("127.0.0.1")
    pool.serve = serve
    await serve(server)
    yield pool
    await pool.server.stop(None)


@pytest.fixture
def destination():
    return Pool(2, [7, 8, 0, 15])


@contextmanager
def running_store():
    serve = f"print('at', (store := Store({STORE_ROWS * ROW}, '127.0.0.1')).address); input()"
    code = f"from kvtransfer.store import Store; {serve}"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-uc", code], stdin=pipe, stdout=pipe, text=True) as process:
        process.address = next(line for line in process.stdout if line.startswith("at ")).split()[1]
        yield process
        process.kill()


@pytest.fixture
def store():
    with running_store() as process:
        yield process


async def test_a_routers_index_follows_a_stores_prefixes_until_it_dies(source, destination, store):
    async def keep():
        async with source.saved(store.address, prefix_name(b"2"), prefix=True):
            pass

    def known():
        return list(index.find([b"0", b"1", b"2"]))

    await keep()
    catalogs = Catalogs(index := PrefixIndex())
    catalogs.follow([SimpleNamespace(alive=True, info=WorkerInfo(), load=Load(stores=[store.address]))])
    await eventually(lambda: known() == [(3, [store.address])])
    await destination.read(store.address, prefix_name(b"2"))
    assert destination.contents() == source.contents()
    async with Pool(3, [0, 1, 2, 3]).saved(store.address):  # A retraction crowds it out.
        await eventually(lambda: not known())
    await asyncio.sleep(0.1)
    await keep()
    await eventually(known)
    store.kill()
    await eventually(lambda: not known())
    catalogs.follow([])


async def test_pool_to_pool_is_exact_and_touches_nothing_else(source, destination):
    before = destination.bytes.copy()
    await destination.read(source.address)
    assert destination.contents() == source.contents() and destination.committed == 768
    changed = destination.bytes != before
    assert np.flatnonzero(changed.any(1)).tolist() == [0, 7, 8, 15] and not changed[15, 1024:].any()


async def test_bytes_that_changed_after_their_checksum_are_not_committed(source, destination):
    source.after_offer = lambda: source.bytes[5].fill(0)
    with pytest.raises(DamagedError, match="block 3 of cache group 1"):
        await destination.read(source.address)
    assert destination.committed is None


async def test_good_bytes_are_not_committed_unless_the_pin_held(source, destination):
    source.pinned = False
    with pytest.raises(MoveError, match="the pin lapsed"):
        await destination.read(source.address)
    assert destination.committed is None


@pytest.mark.parametrize("node", ["this", "another"])
async def test_through_the_store(source, destination, store, monkeypatch, node):
    async with source.saved(store.address):
        if node == "another":  # So it cannot map the store, and reads through its NIXL agent.
            monkeypatch.setattr(rank, "is_local_store", lambda _: False)
        await destination.read(store.address)
    assert destination.contents() == source.contents()
    assert bool(destination.rank._remote) == (node == "another")


async def test_the_store_keeps_a_snapshot_only_while_its_writer_does(source, destination, store):
    async with source.saved(store.address):
        with pytest.raises(StoreFullError):
            async with destination.saved(store.address, "other"):
                pass
    await asyncio.sleep(0.1)
    with pytest.raises(MoveError, match="no such snapshot"):
        await destination.read(store.address)
    async with destination.saved(store.address, "other"):
        await source.read(store.address, "other")
    assert source.contents() == destination.contents()


async def test_a_checkpoint_outlives_its_writer_and_its_first_store(source, destination, store):
    keepers = Keepers(LAYOUT)
    async with source.saved(store.address, checkpoint=True):
        pass
    with running_store() as backup:
        await keepers.copy("snapshot", store.address, backup.address)
        store.kill()
        await destination.read(backup.address)
        assert destination.contents() == source.contents()
        await keepers.drop("snapshot", backup.address)
        with pytest.raises(MoveError, match="no such snapshot"):
            await destination.read(backup.address)


async def test_a_checkpoint_yields_to_a_retraction_but_not_to_another_checkpoint(source, destination, store):
    async with source.saved(store.address, checkpoint=True):
        pass
    with pytest.raises(StoreFullError):
        async with destination.saved(store.address, "other", checkpoint=True):
            pass
    async with destination.saved(store.address, "other"):
        with pytest.raises(MoveError, match="no such snapshot"):
            await source.read(store.address)


async def test_a_damaged_body_block_is_not_shared_with_later_snapshots(source, destination, store):
    async with source.saved(store.address):
        (arena,) = source.rank._mapped.values()
        arena[0] ^= 1
        with pytest.raises(DamagedError):
            await destination.read(store.address)
    await asyncio.sleep(0.1)
    async with source.saved(store.address):
        await destination.read(store.address)
    assert destination.contents() == source.contents()


async def test_a_dead_place_fails_moves_and_is_unmapped(source, store):
    await source.peers.attach(store.address)
    assert source.rank._mapped
    store.kill()
    store.wait()
    with pytest.raises(MoveError):
        async with source.saved(store.address):
            pass
    await asyncio.sleep(0.2)
    assert not source.rank._mapped


async def test_a_store_stays_mapped_when_only_its_link_breaks_and_not_once_it_dies(source, store):
    await source.peers.attach(store.address)
    (arena,) = source.rank._mapped.values()
    port = int(store.address.rpartition(":")[2])
    (link,) = (link for link in psutil.Process().net_connections() if link.raddr and link.raddr.port == port)
    with socket.socket(fileno=os.dup(link.fd)) as connection:
        connection.shutdown(socket.SHUT_RDWR)
    await asyncio.sleep(0.2)
    async with source.saved(store.address):
        assert [mapped is arena for mapped in source.rank._mapped.values()] == [True]
    store.kill()
    await eventually(lambda: not source.rank._mapped)


async def test_a_place_that_was_out_of_reach_stays_attached_when_its_old_reader_ends(source, destination):
    async with destination.peers.read(source.address, "snapshot"):
        await source.server.stop(None)
        internal_port(server := grpc.aio.server(), source.address)
        await source.serve(server)
        await asyncio.sleep(0.1)
        await destination.read(source.address)
    await asyncio.sleep(0.1)
    destination.rank._agent.disconnect(source.rank.region)  # As NIXL does after a failed transfer.
    destination.bytes.fill(0)
    await destination.read(source.address)
    assert destination.contents() == source.contents()


def test_a_store_bigger_than_memory_is_refused():
    with pytest.raises(ValueError, match=r"store\.bytes is .* but this node has"):
        Store(1 << 50, "127.0.0.1")
