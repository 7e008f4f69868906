import pytest
from collector import Collector
from plain import PlainEngine
from running import TAPPED, running

# The steps overlap, as on a GPU. The decoder's 24 MiB hold six short streams.
OVERLAPPED = {**TAPPED, "async_scheduling": True}
MAIN = {
    "model": "tiny-v4",
    "prefill": {"pool_bytes": "256MiB", "engine": OVERLAPPED},
    "decode": {"pool_bytes": "24MiB", "max_stall_s": 0.2, "engine": OVERLAPPED},
    "store": {"bytes": "256MiB"},
    # A busy machine must not pass for a hang.
    "health": {"suspect_s": 60},
    "router": {
        "max_queued_requests": 48,
        "slow_reader_s": 5,
        "cache_groups": {"ann": "friends", "bob": "friends"},
    },
}


@pytest.fixture(scope="session")
def plain():
    return PlainEngine()


@pytest.fixture(scope="session")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="session")
def main_cluster(tmp_path_factory, collector):
    config = {**MAIN, "tracing": {"endpoint": collector.endpoint, "sample": 0}}
    with running(tmp_path_factory.mktemp("main"), config) as cluster:
        yield cluster


@pytest.fixture
def cluster(main_cluster):
    """Shared by most tests. Each must leave every block free."""
    yield main_cluster
    main_cluster.wait_until_idle()
