"""Counts what a pool's copies carry, and the time that they take."""

import time
from collections import Counter

from baton.v1.transfer_pb2 import CopyJob, Part, Region
from kvtransfer.layout import Layout
from kvtransfer.rank import Rank


class Gauge:
    """Adds to `copied_bytes/WAY` and `copy_microseconds/WAY`, where WAY is "in" or "out"."""

    def __init__(self, rank: Rank, layout: Layout, totals: Counter[str]) -> None:
        self._rank, self._totals = rank, totals
        self._widths = [group.width_bytes for group in layout.groups]

    async def attach(self, place: Region) -> None:
        await self._rank.attach(place)

    async def detach(self, place: Region) -> None:
        await self._rank.detach(place)

    async def checksum(self, part: Part) -> Part:
        return await self._rank.checksum(part)

    async def copy(self, job: CopyJob) -> None:
        way, began_ns = "out" if job.outward else "in", time.perf_counter_ns()
        await self._rank.copy(job)
        self._totals[f"copy_microseconds/{way}"] += (time.perf_counter_ns() - began_ns) // 1000
        self._totals[f"copied_bytes/{way}"] += sum(self._widths[block.group] for block in job.blocks)
