"""vLLM's block pool, by Baton's names. For the engine's thread only."""

import bisect
from collections.abc import Callable, Iterable, Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id

from baton.v1.transfer_pb2 import Block
from kvtransfer.errors import MoveError
from kvtransfer.layout import Layout
from kvtransfer.names import copy_name

# For each cache group, the rows of the blocks that are live at a position.
Rows = list[list[int]]


class Pool:
    def __init__(self, manager: KVCacheManager, layout: Layout) -> None:
        self._manager, self._blocks, self._layout = manager, manager.block_pool, layout
        self.total_blocks = self._blocks.num_gpu_blocks - 1  # Less vLLM's null block.
        self.is_caching: bool = manager.enable_caching
        # Cached blocks that have been reused for something else.
        self.dropped_blocks = 0
        drop = self._blocks._maybe_evict_cached_block

        def count_drop(block: KVCacheBlock) -> bool:
            self.dropped_blocks += (was_cached := drop(block))
            return was_cached

        self._blocks._maybe_evict_cached_block = count_drop

    @property
    def used_blocks(self) -> int:
        """Any thread may read this."""
        return self.total_blocks - self._blocks.get_num_free_blocks()

    def used_by_group(self) -> list[int]:
        """The body's count includes all that only a move holds."""
        counts = [0] * len(self._layout.groups)
        for number, manager in enumerate(self._manager.coordinator.single_type_managers):
            for table in manager.req_to_blocks.values() if number != self._layout.body_group else ():
                counts[number] += len(table) - bisect.bisect(table, False, key=lambda b: not b.is_null)
        counts[self._layout.body_group] = self.used_blocks - sum(counts)
        return [max(count, 0) for count in counts]

    def allocate(self, request_id: str, position: int, names: Sequence[bytes], windows: bool) -> int | None:
        """Give a request the blocks of a snapshot, unwritten except for a shared prefix of `names`.

        One that has only a body gets the rest. Returns how many body blocks it had or shares, or None if
        the blocks are not free yet. vLLM's own lookup would also want the windows at the prefix's end;
        a snapshot brings the only ones it needs.
        """
        layout, managers = self._layout, self._manager.coordinator.single_type_managers
        held = len(managers[layout.body_group].req_to_blocks.get(request_id, ()))
        shared = [] if held else self._find(names)
        groups = range(len(managers)) if windows else [layout.body_group]
        wanted = sum(len(layout.groups[group].held(position)) for group in groups) - held
        if wanted - sum(block.ref_cnt > 0 for block in shared) > self._blocks.get_num_free_blocks():
            return None
        # Take hold of all shared blocks first, or a fresh block could be one of them.
        for group in groups:
            if group != layout.body_group:
                managers[group].add_local_computed_blocks(request_id, [], 0, position)
            elif not held:
                hit = len(shared) * layout.block_tokens
                managers[group].add_local_computed_blocks(request_id, shared, hit, position - hit)
        for group in groups:
            managers[group].allocate_external_computed_blocks(
                request_id, 0, position, record_for_zeroing=False
            )
        return held or len(shared)

    def share_prefix(self, request_id: str, names: Sequence[bytes]) -> int:
        """Give a request that has no blocks the longest prefix of `names` here. Returns its position."""
        if not (rows := self.find_prefix(names)):
            return 0
        position = len(rows[self._layout.body_group]) * self._layout.block_tokens
        managers = self._manager.coordinator.single_type_managers
        for manager, group, live in zip(managers, self._layout.groups, rows, strict=True):
            blocks = [self._blocks.null_block] * group.live(position).start + self._at([live])
            manager.add_local_computed_blocks(request_id, blocks, position, 0)
        return position

    def find_prefix(self, names: Sequence[bytes]) -> Rows | None:
        """The longest that has its body and all its windows. Their blocks are full, so nobody writes them."""
        body = [block.block_id for block in self._find(names)]
        for count in range(len(body), 0, -1):
            rows = []
            for number, group in enumerate(self._layout.groups):
                if group.reach_tokens:
                    keys = self._window_names(names[count - 1], number, count)
                    rows.append([block.block_id for block in self._find(keys, number)])
                    if len(rows[-1]) < len(keys):
                        break
                else:
                    rows.append(body[:count])
            else:
                return rows
        return None

    def keep_prefix(self, names: Sequence[bytes], rows: Rows, on_loss: Callable[[], object]) -> None:
        """Let these pinned blocks be found until vLLM reuses one, which calls `on_loss`."""
        for number, (group, live) in enumerate(zip(self._layout.groups, rows, strict=True)):
            keys = self._window_names(names[-1], number, len(names)) if group.reach_tokens else names
            for key, row in zip(keys, live, strict=True):
                self._name(row, number, key)
            for row in live if group.reach_tokens else live[-1:]:  # A body is reused from its end.
                self._blocks._reuse_watchers[row] = lambda _: on_loss()

    def live_rows(self, request_id: str, position: int) -> Rows | None:
        """None until it has them all. Raises if it has let one go."""
        tables = [
            manager.req_to_blocks[request_id] for manager in self._manager.coordinator.single_type_managers
        ]
        lives = [group.live(position) for group in self._layout.groups]
        if any(len(table) < live.stop for table, live in zip(tables, lives, strict=True)):
            return None
        if any(live and table[live.start].is_null for table, live in zip(tables, lives, strict=True)):
            raise MoveError("the request had passed the boundary")
        return [self.rows(request_id, number, live) for number, live in enumerate(lives)]

    def pin(self, rows: Rows) -> None:
        """Keep these blocks from being reused, whatever their request does."""
        self._blocks.touch(self._at(rows))

    def unpin(self, rows: Rows) -> None:
        self._blocks.free_blocks(reversed(self._at(rows)))

    def rows(self, request_id: str, group: int, indexes: range) -> list[int]:
        table = self._manager.coordinator.single_type_managers[group].req_to_blocks[request_id]
        return [block.block_id for block in table[indexes.start : indexes.stop]]

    def publish(self, blocks: Iterable[Block]) -> None:
        """Let later snapshots share these body blocks, in use or not, until vLLM reuses their rows."""
        for block in blocks if self.is_caching else ():
            self._name(block.row, block.group, block.name)
            self._name(block.row, block.group, copy_name(block))

    def _name(self, row: int, group: int, name: bytes) -> None:
        key = make_block_hash_with_group_id(name, group)
        self._blocks._insert_block_hash(key, self._blocks.blocks[row], None)

    def _window_names(self, last_block: bytes, group: int, body_blocks: int) -> list[bytes]:
        live = self._layout.groups[group].live(body_blocks * self._layout.block_tokens)
        return [last_block + index.to_bytes(4, "little") for index in live]

    def _at(self, rows: Rows) -> list[KVCacheBlock]:
        return [self._blocks.blocks[row] for live in rows for row in live]

    def _find(self, names: Sequence[bytes], group: int | None = None) -> list[KVCacheBlock]:
        found: list[KVCacheBlock] = []
        groups = [self._layout.body_group if group is None else group]
        for name in names:
            if not (blocks := self._blocks.get_cached_block(name, groups)):
                break
            found += blocks
        return found
