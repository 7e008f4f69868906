"""The scenario that replays requests on the cluster that a configuration describes."""

from collections.abc import Sequence

from baton.config import Config, Role
from baton.settings import ConfigError
from deploy.simulator.costs import V4_FLASH
from deploy.simulator.scenario import Pool, Request, Scenario

# For a pool without `pool_bytes`: those of the engines that the costs were measured on.
POOL_BYTES = {"prefill": 10 << 30, "decode": 2 << 30}
MAX_STORE_ROWS = 1 << 24


def replay_of(
    requests: Sequence[Request], config: Config, prefill: int | None = None, decode: int | None = None
) -> Scenario:
    """`prefill` and `decode` replace the configured numbers of workers. Each has a node of its own."""
    pools = _pool(config, "prefill", prefill), _pool(config, "decode", decode)
    return Scenario(
        requests,
        *pools,
        nodes=sum(pool.workers for pool in pools),
        store_rows=min(config.store.bytes // V4_FLASH.row_bytes, MAX_STORE_ROWS),
        router=config.router,
        health=config.health,
        max_stall_s=config.decode.max_stall_s,
        checkpoint_tokens=config.decode.checkpoint_tokens,
        batch_tokens=_engine_count(config, "prefill", "max_num_batched_tokens", Scenario.batch_tokens),
        check_stalls=False,
    )


def _pool(config: Config, role: Role, workers: int | None) -> Pool:
    pool = config.pools[role]
    blocks = (pool.pool_bytes or POOL_BYTES[role]) // V4_FLASH.row_bytes - 1  # Less vLLM's null block.
    seats = _engine_count(config, role, "max_num_seqs", Pool._field_defaults["max_requests"])
    if not 0 < blocks < 1 << 22:
        raise ConfigError(f"{role}.pool_bytes should be from 2MiB to 3TiB to be simulated")
    return Pool(workers or pool.replicas, blocks, seats)


def _engine_count(config: Config, role: Role, key: str, default: int) -> int:
    count = config.pools[role].engine.get(key, default)
    if type(count) is not int or not 1 <= count <= 1 << 20:
        raise ConfigError(f"{role}.engine.{key} should be an integer from 1 to {1 << 20}, not {count!r:.60}")
    return count
