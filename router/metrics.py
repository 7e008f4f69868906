"""The cluster's Prometheus metrics, from the workers' last reports."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.cluster import Cluster

TOTALS = {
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
}


class ClusterCollector(Collector):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[Metric]:
        cluster, links = self._cluster, self._cluster.links.values()
        for name, meaning in TOTALS.items():
            value = cluster.links.retired[name] + sum(link.load.counters[name] for link in links)
            yield CounterMetricFamily(f"baton_{name}", meaning, value)
        yield CounterMetricFamily("baton_refusals", "Requests refused by a full queue.", cluster.refusals)
        yield GaugeMetricFamily("baton_streams", "Open streams, waiting ones included.", cluster.streams)
        yield GaugeMetricFamily("baton_queued_requests", "Waiting streams.", len(cluster.dispatcher.queue))
        index = cluster.dispatcher.reuse.index
        yield GaugeMetricFamily(
            "baton_known_prefixes", "Copies of prefixes in this router's index.", len(index)
        )
        labels = ["worker", "role"]
        computed = CounterMetricFamily(
            "baton_computed_tokens", "Tokens run through the model.", labels=labels
        )
        up = GaugeMetricFamily("baton_worker_up", "1 while the worker serves.", labels=labels)
        running = GaugeMetricFamily("baton_running_requests", "Requests that it has admitted.", labels=labels)
        used = GaugeMetricFamily(
            "baton_used_blocks", "Blocks that requests or transfers hold.", labels=labels
        )
        total = GaugeMetricFamily("baton_total_blocks", "Blocks in its pool.", labels=labels)
        for link in links:
            worker = [link.info.id, link.info.role]
            computed.add_metric(worker, link.load.counters["computed_tokens"])
            up.add_metric(worker, cluster.state_of(link.info.id) in ("ready", "draining"))
            if link.alive:
                running.add_metric(worker, link.load.running)
                used.add_metric(worker, link.load.used_blocks)
                total.add_metric(worker, link.info.total_blocks)
        yield from (computed, up, running, used, total)
