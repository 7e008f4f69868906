"""Prometheus metrics of what each tenant has used, through all routers together."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.credentials import Credentials
from router.meter import Meter

FIELDS = {
    "requests": (CounterMetricFamily, "Calls that its quota has let through."),
    "prompt_tokens": (CounterMetricFamily, "Tokens of its prompts."),
    "completion_tokens": (CounterMetricFamily, "Tokens generated for it."),
    "refusals": (CounterMetricFamily, "Calls refused by its quota."),
    "streams": (GaugeMetricFamily, "Its open streams."),
}


class UsageCollector(Collector):
    def __init__(self, meter: Meter, credentials: Credentials) -> None:
        self._meter, self._credentials = meter, credentials

    def collect(self) -> Iterator[Metric]:
        totals = self._meter.totals()
        for name, (kind, meaning) in FIELDS.items():
            family = kind(f"baton_tenant_{name}", meaning, labels=["tenant"])
            for tenant, use in totals.items():
                family.add_metric([tenant], getattr(use, name))
            yield family
        bad = GaugeMetricFamily("baton_bad_file", "1 while an older file stays in force.", labels=["file"])
        for name, watched in self._credentials.files.items():
            bad.add_metric([name], not watched.is_sound)
        yield bad
