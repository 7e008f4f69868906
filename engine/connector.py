"""Baton's vLLM connector: it opens each rank's pool to moves, and keeps vLLM from preempting.

Moves do not ride on the engine's steps. They touch only blocks whose steps have ended, so they run
beside the step loop, start at once and need no CUDA event. Hence the ranks' hooks are empty.
For a connector in the role `kv_both`, vLLM ends a step only after the draft layer has written too.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from baton.rpc import LoopThread
from baton.v1.transfer_pb2 import Region
from kvtransfer.layout import Group, Layout
from kvtransfer.memory import HostMemory, PoolMemory
from kvtransfer.rank import LocalRank
from kvtransfer.ranks import RankService

# Begins the ids of a worker's own requests, which no metric counts.
PROBE = "probe/"


@dataclass
class RankHandle(base.KVConnectorHandshakeMetadata):
    layout: Layout
    region: Region
    # The rank itself if it shares the scheduler's process, or else its address.
    rank: LocalRank | str


class BatonConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.ranks: list[RankHandle] = []
        self.requests: dict[str, Request] = {}
        self.on_schedule: Callable[[], None] = lambda: None
        self.computed_tokens = 0
        self.recomputed_tokens = 0
        self.draft_tokens = 0

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Block outermost. V4's own layouts all are."""
        return None if vllm_config.model_config.use_mla else "BLHNC"

    # In each rank's process.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        layers = self._vllm_config.compilation_config.static_forward_context
        self.rows, self.layout = _as_rows(kv_caches, self._kv_cache_config, layers)

    def get_handshake_metadata(self) -> RankHandle:
        rank = LocalRank(_memory(self.rows), self.layout)
        if self._vllm_config.parallel_config.world_size == 1:
            return RankHandle(self.layout, rank.region, rank)
        self._service = RankService(rank)
        address = LoopThread("rank").run(self._service.start(os.environ.get("VLLM_HOST_IP", "127.0.0.1")))
        return RankHandle(self.layout, rank.region, address)

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = start_load_kv

    # In the scheduler's process.

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankHandle]) -> None:
        self.ranks = [metadata[rank] for rank in sorted(metadata)]

    def has_pending_block_frees(self) -> bool:
        """Always, so that a request short of blocks misses a step and keeps its cache.

        The roles admit only what fits, and make room themselves.
        """
        return True

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> base.KVConnectorMetadata:
        self.on_schedule()
        self.draft_tokens += sum(map(len, scheduler_output.scheduled_spec_decode_tokens.values()))
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            if request_id.startswith(PROBE):
                continue
            self.computed_tokens += count
            request = self.requests[request_id]
            # Once a request has output, all its tokens but the last have been computed somewhere.
            behind = request.num_tokens - 1 - request.num_computed_tokens
            if behind > 0 and request.num_output_tokens:
                self.recomputed_tokens += min(count, behind)
        return base.KVConnectorMetadata()

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def update_state_after_alloc(self, *args: Any) -> None:
        pass

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, None]:
        return False, None


def _as_rows(
    caches: dict[str, torch.Tensor], config: KVCacheConfig, layers: dict[str, Any]
) -> tuple[torch.Tensor, Layout]:
    """The pool as [block, byte]. Each group's pages are one range at the start of a row."""
    first = next(iter(caches.values()))
    pool = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
    row_bytes = config.kv_cache_tensors[0].block_stride
    groups = []
    for group in config.kv_cache_groups:
        offsets = {name: caches[name].data_ptr() - pool.data_ptr() for name in group.kv_cache_specs}
        width = max(offsets[name] + spec.page_size_bytes for name, spec in group.kv_cache_specs.items())
        if min(offsets.values()) < 0 or width > row_bytes:
            raise ValueError(f"cache layout {config.kv_cache_layout} does not keep a block's layers together")
        stride = math.gcd(*(_stride_tokens(layers.get(name)) for name in group.kv_cache_specs))
        groups.append(Group(group.block_size, group.sliding_window_reach, width, stride))
    if [group.reach_tokens for group in groups].count(0) != 1:
        raise ValueError("Baton needs a model with exactly one cache group that keeps every token")
    rows = pool[: config.num_blocks * row_bytes].view(config.num_blocks, row_bytes)
    return rows, Layout(row_bytes, tuple(groups))


def _stride_tokens(layer: Any) -> int:
    """V4's compressors read their state once in each group of tokens. Groups of four overlap."""
    if type(layer).__module__ != "vllm.models.deepseek_v4.compressor":
        return 1
    return {8: 4, 128: 128}[layer.sliding_window]


def _memory(rows: torch.Tensor) -> PoolMemory:
    if not rows.is_cuda:
        return HostMemory(rows.numpy())
    from kvtransfer.gpu_memory import GpuMemory

    return GpuMemory(rows)
