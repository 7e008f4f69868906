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

    def allocate(self, request_id: str, position: int, names: Sequence[bytes]) -> int | None:
        """Give a request the blocks of a snapshot, unwritten except for a shared prefix of `names`.

        Returns the length of that prefix, or None if the blocks are not free yet. vLLM's own lookup
        would also want the windows at the prefix's end; a snapshot brings the only ones it needs.
        """
        shared = self._find(names)
        wanted = sum(len(group.live(position)) for group in self._layout.groups)
        if wanted - sum(block.ref_cnt > 0 for block in shared) > self._blocks.get_num_free_blocks():
            return None
        managers = self._manager.coordinator.single_type_managers
        hits = [shared if group == self._layout.body_group else [] for group in range(len(managers))]
        counts = [(hit := len(blocks) * self._layout.block_tokens, position - hit) for blocks in hits]
        # Take hold of all shared blocks first, or a fresh block could be one of them.
        for manager, blocks, count in zip(managers, hits, counts, strict=True):
            manager.add_local_computed_blocks(request_id, blocks, *count)
        for manager, count in zip(managers, counts, strict=True):
            manager.allocate_external_computed_blocks(request_id, *count, record_for_zeroing=False)
        return len(shared)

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
