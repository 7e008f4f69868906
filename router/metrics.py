"""The cluster's Prometheus metrics. Every router reports all of them, for the whole cluster."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from router.cluster import Cluster
from router.figures import BUCKETS_S
from router.meter import STALE_S
from router.observer import Outcome

TOTALS = {
    "dropped_blocks": "Cached blocks that a decoder reused for other streams.",
    "retractions": "Streams moved from a decoder's pool to its store.",
    "migrations": "Streams moved from one decoder to another.",
    "checkpoints": "Checkpoints that reached a store.",
    "skipped_checkpoints": "Checkpoints, or copies of one to another node, that were given up.",
    "recoveries": "Prefills that started from a checkpoint.",
    "cached_tokens": "Tokens that prefill workers did not have to compute.",
    "fetched_prefixes": "Prefills that started from a prefix in another place.",
    "evictions": "Streams whose cache was dropped because neither pool nor store had room.",
    "recomputed_tokens": "Tokens computed again for a stream that had already produced output.",
    "transfer_bytes": "Cache bytes that reached a pool and passed their checksums.",
    "damaged_moves": "Moves given up because bytes failed their checksums.",
    "draft_tokens": "Tokens that the MTP layer proposed.",
    "accepted_draft_tokens": "Those of them that were kept.",
}
HISTOGRAMS = {
    "queue": "From a request's arrival to the start of its prefill.",
    "first_token": "From a request's arrival to its first token.",
    "token_interval": "Each answer's mean time between tokens.",
    "stall": "Gaps of over half a second in an answer.",
    "request": "From a request's arrival to its end.",
}
GAUGES: dict[str, tuple[Callable[[list[float]], float], str]] = {
    "streams": (sum, "Open streams, waiting ones included."),
    "queued_requests": (sum, "Waiting streams."),
    "longest_stall_seconds": (max, "The longest that an open answer has now gone without a token."),
    "known_prefixes": (max, "Copies of prefixes in a router's index."),
}
# By field of a worker's load.
WORKER_GAUGES = {
    "running": ("running_requests", "Requests that it has admitted."),
    "retracted": ("retracted_requests", "Those of them that wait in the store."),
    "used_blocks": ("used_blocks", "Blocks that requests or transfers hold."),
}
_WORKER = ["worker", "role"]


class ClusterCollector(Collector):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._figures = cluster, cluster.figures

    def collect(self) -> Iterator[Metric]:
        yield from self._of_routers()
        yield from self._of_all_workers()
        yield from self._of_each_worker()

    def _of_routers(self) -> Iterator[Metric]:
        total = self._figures.total
        yield CounterMetricFamily("baton_refusals", "Requests refused by a full queue.", total("refusals"))
        requests = CounterMetricFamily("baton_requests", "Streams that have ended.", labels=["outcome"])
        for outcome in get_args(Outcome):
            requests.add_metric([outcome], total(f"requests/{outcome}"))
        yield requests
        bounds = [*map(floatToGoString, BUCKETS_S), "+Inf"]
        for name, meaning in HISTOGRAMS.items():
            counts = accumulate(total(f"{name}/{bucket}") for bucket in range(len(bounds)))
            buckets = list(zip(bounds, counts, strict=True))
            yield HistogramMetricFamily(f"baton_{name}_seconds", meaning, buckets, total(f"{name}/sum"))
        for name, (combine, meaning) in GAUGES.items():
            readings = self._figures.readings(name, time.time() - STALE_S)
            yield GaugeMetricFamily(f"baton_{name}", meaning, combine(readings))

    def _of_all_workers(self) -> Iterator[Metric]:
        totals = Counter(self._figures.retired)
        for link in self._cluster.links.values():
            totals.update(dict(link.load.counters))
        for name, meaning in TOTALS.items():
            yield CounterMetricFamily(f"baton_{name}", meaning, totals[name])
        copied = CounterMetricFamily(
            "baton_copied_bytes", "Copied into or out of pools.", labels=["direction"]
        )
        spent = CounterMetricFamily("baton_copy_seconds", "The time that it took.", labels=["direction"])
        for way in ("in", "out"):
            copied.add_metric([way], totals[f"copied_bytes/{way}"])
            spent.add_metric([way], totals[f"copy_microseconds/{way}"] / 1e6)
        yield from (copied, spent)

    def _of_each_worker(self) -> Iterator[Metric]:
        computed = CounterMetricFamily(
            "baton_computed_tokens", "Tokens run through the model.", labels=_WORKER
        )
        up = GaugeMetricFamily("baton_worker_up", "1 while the worker serves.", labels=_WORKER)
        total = GaugeMetricFamily("baton_total_blocks", "Blocks in its pool.", labels=_WORKER)
        groups = GaugeMetricFamily(
            "baton_group_blocks", "Used blocks by cache group.", labels=[*_WORKER, "group"]
        )
        gauges = {
            field: GaugeMetricFamily(f"baton_{name}", meaning, labels=_WORKER)
            for field, (name, meaning) in WORKER_GAUGES.items()
        }
        for link in self._cluster.links.values():
            worker = [link.info.id, link.info.role]
            computed.add_metric(worker, link.load.counters["computed_tokens"])
            up.add_metric(worker, self._cluster.state_of(link.info.id) in ("ready", "draining"))
            if link.alive:
                total.add_metric(worker, link.info.total_blocks)
                for field, gauge in gauges.items():
                    gauge.add_metric(worker, getattr(link.load, field))
                for name, blocks in zip(link.info.cache_groups, link.load.group_blocks, strict=False):
                    groups.add_metric([*worker, name], blocks)
        yield from (computed, up, total, groups, *gauges.values())
