import asyncio

import pytest

from decode import arrivals
from decode.arrivals import Arrivals


async def load(expected, names):
    async with expected.expect(names):
        pass


async def test_a_load_waits_only_for_the_blocks_that_it_can_share():
    expected = Arrivals()
    async with expected.expect([b"a", b"b", b"c"]) as arrived:
        other = asyncio.create_task(load(expected, [b"a", b"b", b"x"]))
        for name in (b"a", b"b"):
            assert not (await asyncio.wait([other], timeout=0.01))[0]
            arrived([name])
        await asyncio.wait_for(other, 1)


@pytest.mark.parametrize("first_ends", [True, False])
async def test_it_does_not_wait_for_ever(monkeypatch, first_ends):
    monkeypatch.setattr(arrivals, "MAX_WAIT_S", 60 if first_ends else 0.01)
    expected = Arrivals()
    async with expected.expect([b"a"]):
        other = asyncio.create_task(load(expected, [b"a"]))
        await asyncio.sleep(0) if first_ends else await asyncio.wait_for(other, 5)
    await asyncio.wait_for(other, 5)
    assert other.done()
