"""The store: the production shelf, and a record of what each of its rows really holds."""

from collections import Counter
from typing import NamedTuple

from baton.v1.transfer_pb2 import Block
from deploy.simulator.pool import Resident
from deploy.simulator.world import ViolationError
from kvtransfer.layout import Layout
from kvtransfer.shelf import Shelf


class Snapshot(NamedTuple):
    blocks: list[Block]
    rows: list[int]
    contents: list[object]
    written_bytes: int
    size_bytes: int


class Store:
    def __init__(self, rows: int, layout: Layout) -> None:
        self._shelf, self._layout, self._rows = Shelf(rows), layout, rows
        self._contents: dict[int, object] = {}
        self._holders = Counter[int]()

    def write(self, resident: Resident) -> Snapshot:
        """Raises StoreFullError."""
        layout, position = self._layout, resident.settled
        blocks = [
            Block(group=number, name=_name(resident, index) if is_full_body else b"")
            for number, group in enumerate(layout.groups)
            for index in group.live(position)
            for is_full_body in [not group.reach_tokens and index < position // group.block_tokens]
        ]
        rows, fresh = self._shelf.claim(blocks)
        contents = [block.name or object() for block in blocks]
        for block, row in zip(blocks, rows, strict=True):
            block.row = row
        for index, row in fresh.items():
            if self._holders[row] or not 0 <= row < self._rows:
                raise ViolationError(f"the store gave out row {row}, which is not free")
            self._contents[row] = contents[index]
        self._holders.update(rows)
        sizes = [layout.groups[block.group].width_bytes for block in blocks]
        return Snapshot(blocks, rows, contents, sum(sizes[index] for index in fresh), sum(sizes))

    def commit(self, snapshot: Snapshot) -> None:
        self._shelf.publish(snapshot.blocks)

    def read(self, snapshot: Snapshot) -> None:
        if [self._contents[row] for row in snapshot.rows] != snapshot.contents:
            raise ViolationError("a stored snapshot was overwritten")

    def release(self, snapshot: Snapshot) -> None:
        self._shelf.release(snapshot.rows)
        self._holders -= Counter(snapshot.rows)
        if self._shelf.held_rows != len(self._holders):
            raise ViolationError(f"the store counts {self._shelf.held_rows} rows for {len(self._holders)}")

    def check_idle(self) -> None:
        if self._holders:
            raise ViolationError(f"the store still holds {len(self._holders)} rows")


def _name(resident: Resident, index: int) -> bytes:
    return b"%d/%d" % (-1 if index < resident.common_blocks else resident.request, index)
