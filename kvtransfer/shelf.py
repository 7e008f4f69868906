"""Which of a store's rows hold what. Free + cached + held = all rows."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from baton.v1.transfer_pb2 import Block, Part
from kvtransfer.errors import StoreFullError
from kvtransfer.names import copy_name, last_block

# A checkpoint that has not been renewed for this long may have lost its stream.
STALE_S = 60


class Shelf:
    """Body blocks are shared between snapshots, and stay cached until their rows are needed.

    Then prefixes yield, least recently used first. Then checkpoints do, oldest first: all of them to a
    retracted stream, and the stale ones to a new checkpoint or prefix.
    """

    def __init__(self, rows: int, on_prefix: Callable[[bytes, bool], None] = lambda *_: None) -> None:
        """`on_prefix` hears whether the prefix with this last block is here, whenever that changes."""
        self._rows, self._on_prefix = rows, on_prefix
        self._free = list(reversed(range(rows)))
        self._holders = Counter[int]()
        self._cached = OrderedDict[int, None]()  # Least recently used first.
        self._row_of: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}
        self._checkpoints: dict[str, tuple[float, Part]] = {}  # Oldest first.
        self._prefixes = OrderedDict[bytes, list[int]]()  # Least recently used first.
        self._parts: dict[bytes, Part] = {}
        # Prefixes that only a checkpoint has asked for, with its name. Its successor replaces them.
        self._provisional: dict[bytes, str] = {}

    @property
    def held_rows(self) -> int:
        return len(self._holders)

    def claim(
        self, blocks: Sequence[Block], checkpoint_s: float = math.inf
    ) -> tuple[list[int], dict[int, int]]:
        """Hold a row for each block, or for none. Returns them, and by position those to fill.

        For a checkpoint or a prefix, give the time.
        """
        known = [self._row_of.get(copy_name(block)) for block in blocks]
        self.hold(found := [row for row in known if row is not None])
        while (wanted := len(blocks) - len(found)) > (spare := len(self._free) + len(self._cached)):
            if len(blocks) > self._rows or not self._make_room(checkpoint_s):
                self.release(found)
                raise StoreFullError(f"{wanted} blocks do not fit the store's {spare} spare rows")
        fresh = {position: self._take() for position, row in enumerate(known) if row is None}
        self.hold(fresh.values())
        return [fresh[position] if row is None else row for position, row in enumerate(known)], fresh

    def keep(self, name: str, snapshot: Part, now_s: float) -> None:
        """Hold these filled rows as a checkpoint, in place of any with that name."""
        self.hold(block.row for block in snapshot.blocks)
        if (last := self.checkpoint(name)) and self._provisional.get(last_block(last)) == name:
            self.drop_prefix(last_block(last))
        self.drop(name)
        self._checkpoints[name] = (now_s, snapshot)

    def checkpoint(self, name: str) -> Part | None:
        return self._checkpoints[name][1] if name in self._checkpoints else None

    def drop(self, name: str) -> None:
        if kept := self._checkpoints.pop(name, None):
            self.release([block.row for block in kept[1].blocks])

    def keep_prefix(self, snapshot: Part, checkpoint: str = "") -> None:
        """Hold these filled rows for later prompts, in place of any other copy."""
        name, rows = last_block(snapshot), [block.row for block in snapshot.blocks]
        self.hold(rows)
        if name in self._parts:
            self.release(self._prefixes.pop(name))
            self._provisional.pop(name, None)
        elif checkpoint:
            self._provisional[name] = checkpoint
        self._prefixes[name], self._parts[name] = rows, snapshot
        self._on_prefix(name, True)

    def prefix(self, name: bytes) -> Part | None:
        """This counts as a use."""
        if name in self._parts:
            self._prefixes.move_to_end(name)
            self._provisional.pop(name, None)
        return self._parts.get(name)

    def drop_prefix(self, name: bytes) -> None:
        if self._parts.pop(name, None):
            self._provisional.pop(name, None)
            self.release(self._prefixes.pop(name))
            self._on_prefix(name, False)

    def publish(self, blocks: Iterable[Block]) -> None:
        """Let later snapshots share these filled rows."""
        for block in blocks:
            if block.name and (name := copy_name(block)) not in self._row_of:
                self._row_of[name], self._name_of[block.row] = block.row, name

    def forget(self, rows: Iterable[int]) -> None:
        """Share these held rows no more."""
        for row in rows:
            if name := self._name_of.pop(row, None):
                del self._row_of[name]

    def hold(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._cached.pop(row, None)
            self._holders[row] += 1

    def release(self, rows: Sequence[int]) -> None:
        # Backwards, so that a prefix outlasts its continuation and free rows come out in order.
        for row in reversed(rows):
            self._holders[row] -= 1
            if self._holders[row]:
                continue
            del self._holders[row]
            if row in self._name_of:
                self._cached[row] = None
            else:
                self._free.append(row)

    def _make_room(self, checkpoint_s: float) -> bool:
        if self._prefixes:
            self.drop_prefix(next(iter(self._prefixes)))
            return True
        oldest = next(iter(self._checkpoints), None)
        if oldest is None or self._checkpoints[oldest][0] > checkpoint_s - STALE_S:
            return False
        self.drop(oldest)
        return True

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        row, _ = self._cached.popitem(last=False)
        self.forget([row])
        return row
