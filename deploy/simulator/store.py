"""A node's store: the production shelf, and a record of what each of its rows really holds."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from baton.v1.transfer_pb2 import Block, Part
from deploy.simulator.pool import Resident
from deploy.simulator.world import ViolationError, World
from kvtransfer.errors import MoveError
from kvtransfer.layout import Layout
from kvtransfer.shelf import Shelf


class Cache(NamedTuple):
    """What a snapshot is of."""

    names: list[bytes]
    position: int

    @classmethod
    def of(cls, world: World, resident: Resident) -> "Cache":
        return cls(world.names(resident.request, resident.settled), resident.settled)


class Snapshot(NamedTuple):
    cache: Cache
    blocks: list[Block]
    rows: list[int]
    contents: list[object]
    written_bytes: int
    size_bytes: int


class Store:
    def __init__(self, address: str, rows: int, layout: Layout) -> None:
        self.address, self.alive = address, True
        self._shelf, self._layout, self._rows = Shelf(rows, self._on_prefix), layout, rows
        self._contents: dict[int, object] = {}
        self._holders = Counter[int]()
        self._checkpoints: dict[str, Snapshot] = {}  # Oldest first.
        self.prefixes: dict[bytes, Snapshot] = {}
        # Each hears of the prefixes kept and dropped.
        self.watchers: list[Callable[[list[bytes], list[bytes]], None]] = []

    def write(self, cache: Cache, checkpoint_s: float = math.inf) -> Snapshot:
        """Holds its rows until `release`. Raises StoreFullError."""
        self._answer()
        layout, position = self._layout, cache.position
        blocks = [
            Block(group=number, name=cache.names[index] if is_full_body else b"")
            for number, group in enumerate(layout.groups)
            for index in group.live(position)
            for is_full_body in [not group.reach_tokens and index < position // group.block_tokens]
        ]
        try:
            rows, fresh = self._shelf.claim(blocks, checkpoint_s)
        finally:
            while self._checkpoints and not self._shelf.checkpoint(oldest := next(iter(self._checkpoints))):
                self._let_go(self._checkpoints.pop(oldest))
        contents = [block.name or object() for block in blocks]
        for block, row in zip(blocks, rows, strict=True):
            block.row = row
        for index, row in fresh.items():
            if self._holders[row] or not 0 <= row < self._rows:
                raise ViolationError(f"the store gave out row {row}, which is not free")
            self._contents[row] = contents[index]
        self._holders.update(rows)
        sizes = [layout.groups[block.group].width_bytes for block in blocks]
        return Snapshot(cache, blocks, rows, contents, sum(sizes[index] for index in fresh), sum(sizes))

    def commit(self, snapshot: Snapshot) -> None:
        self._answer()
        self._shelf.publish(snapshot.blocks)

    def keep(self, name: str, snapshot: Snapshot, now_s: float) -> None:
        """Commit it as a checkpoint."""
        self.commit(snapshot)
        self._shelf.keep(name, Part(blocks=snapshot.blocks), now_s)
        self._holders.update(snapshot.rows)
        if replaced := self._checkpoints.pop(name, None):
            self._let_go(replaced)
        self._checkpoints[name] = snapshot

    def keep_prefix(self, snapshot: Snapshot, checkpoint: str = "") -> None:
        self.commit(snapshot)
        self._shelf.keep_prefix(Part(blocks=snapshot.blocks), checkpoint)
        self._holders.update(snapshot.rows)
        if replaced := self.prefixes.get(name := snapshot.cache.names[-1]):
            self._let_go(replaced)
        self.prefixes[name] = snapshot

    def die(self) -> None:
        self.alive = False
        for watcher in self.watchers:
            watcher([], list(self.prefixes))

    def open(self, name: str | bytes) -> Snapshot:
        """Holds the rows of a checkpoint, or of a prefix, until `release`."""
        self._answer()
        if not (self._shelf.checkpoint(name) if isinstance(name, str) else self._shelf.prefix(name)):
            raise MoveError("the store has no such snapshot")
        snapshot = self._checkpoints[name] if isinstance(name, str) else self.prefixes[name]
        self._shelf.hold(snapshot.rows)
        self._holders.update(snapshot.rows)
        return snapshot

    def read(self, snapshot: Snapshot) -> None:
        self._answer()
        if [self._contents[row] for row in snapshot.rows] != snapshot.contents:
            raise ViolationError("a stored snapshot was overwritten")

    def release(self, snapshot: Snapshot) -> None:
        self._shelf.release(snapshot.rows)
        self._let_go(snapshot)
        self._check_count()

    def drop(self, name: str) -> None:
        self._shelf.drop(name)
        if dropped := self._checkpoints.pop(name, None):
            self._let_go(dropped)
        self._check_count()

    def check_idle(self) -> int:
        """Returns how many checkpoints nobody dropped. Those may stay, since they yield their rows."""
        stale = list(self._checkpoints)
        for name in stale:
            self.drop(name)
        for prefix in list(self.prefixes):
            self._shelf.drop_prefix(prefix)
        if self._holders:
            raise ViolationError(f"the store still holds {len(self._holders)} rows")
        return len(stale) if self.alive else 0

    def _on_prefix(self, name: bytes, kept: bool) -> None:
        if not kept:
            self._let_go(self.prefixes.pop(name))
        for watcher in self.watchers:
            watcher([name] * kept, [name] * (not kept))

    def _answer(self) -> None:
        if not self.alive:
            raise MoveError("the store is gone")

    def _let_go(self, snapshot: Snapshot) -> None:
        for row in snapshot.rows:
            self._holders[row] -= 1
            if not self._holders[row]:
                del self._holders[row]

    def _check_count(self) -> None:
        if self._shelf.held_rows != len(self._holders):
            raise ViolationError(f"the store counts {self._shelf.held_rows} rows for {len(self._holders)}")


@dataclass(eq=False)
class Node:
    store: Store
    # The node that gets a copy of its checkpoints.
    backup: "Node | None" = None
