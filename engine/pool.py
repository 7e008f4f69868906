"""vLLM's block pool, by the names of body blocks. For the engine's thread only."""

from collections.abc import Iterable, Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id

from baton.v1.transfer_pb2 import Block
from kvtransfer.layout import Layout
from kvtransfer.names import copy_name


class Pool:
    def __init__(self, manager: KVCacheManager, layout: Layout) -> None:
        self._manager, self._blocks, self._layout = manager, manager.block_pool, layout
        self.total_blocks = self._blocks.num_gpu_blocks - 1  # Less vLLM's null block.

    @property
    def used_blocks(self) -> int:
        """Any thread may read this."""
        return self.total_blocks - self._blocks.get_num_free_blocks()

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
        wanted = sum(len(layout.groups[group].live(position)) for group in groups) - held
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

    def pin(self, rows: Iterable[int]) -> None:
        """Keep these blocks from being reused, whatever their request does."""
        self._blocks.touch([self._blocks.blocks[row] for row in rows])

    def unpin(self, rows: Iterable[int]) -> None:
        self._blocks.free_blocks([self._blocks.blocks[row] for row in rows])

    def rows(self, request_id: str, group: int, indexes: range) -> list[int]:
        table = self._manager.coordinator.single_type_managers[group].req_to_blocks[request_id]
        return [block.block_id for block in table[indexes.start : indexes.stop]]

    def publish(self, blocks: Iterable[Block]) -> None:
        """Let later snapshots share these body blocks, in use or not, until vLLM reuses their rows."""
        if not self._manager.enable_caching:
            return
        for block in blocks:
            tokens = (block.index + 1) * self._layout.block_tokens
            for name in (block.name, copy_name(block)):
                key = make_block_hash_with_group_id(name, block.group)
                self._blocks._insert_block_hash(key, self._blocks.blocks[block.row], tokens)

    def _find(self, names: Sequence[bytes]) -> list[KVCacheBlock]:
        found: list[KVCacheBlock] = []
        for name in names:
            if not (blocks := self._blocks.get_cached_block(name, [self._layout.body_group])):
                break
            found += blocks
        return found
