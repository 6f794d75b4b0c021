"""The server's Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ctrdist.serve.live import LiveBundle, ReloadOutcome

_SECONDS = 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5


class ServerMetrics(Collector):
    def __init__(self, live: LiveBundle) -> None:
        self._live = live
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "ctrdist_requests", "Scoring requests", ["status"], registry=registry
        )
        self.rows = Counter("ctrdist_rows", "Scored rows", registry=registry)
        self.unknown_users = Counter(
            "ctrdist_unknown_users", "Rows that got the most popular items", registry=registry
        )
        self.seconds = Histogram(
            "ctrdist_request_seconds", "Time to answer", buckets=_SECONDS, registry=registry
        )
        self.uploads = Gauge("ctrdist_uploads", "Bodies that are being read", registry=registry)
        self.queued = Gauge("ctrdist_queued", "Requests that wait for a thread", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        model = self._live.model
        bundle = GaugeMetricFamily("ctrdist_bundle_info", "The served bundle", labels=["id"])
        bundle.add_metric([model.bundle_id], 1)
        yield bundle
        by_field = model.reader.drift.shares()
        yield _share_gauge("unseen", {field: shares.unseen for field, shares in by_field.items()})
        yield _share_gauge("missing", {field: shares.missing for field, shares in by_field.items()})
        changes = CounterMetricFamily("ctrdist_bundle_changes", "New bundles", labels=["outcome"])
        bundles = [live for live in (self._live, self._live.ranker) if live]
        for outcome in ReloadOutcome:
            changes.add_metric([outcome.value], sum(live.changes[outcome] for live in bundles))
        yield changes


def _share_gauge(kind: str, by_field: Mapping[str, float | None]) -> Metric:
    description = f"The share of {kind} values since the model was loaded"
    gauge = GaugeMetricFamily(f"ctrdist_{kind}_share", description, labels=["field"])
    for field, share in by_field.items():
        if share is not None:
            gauge.add_metric([field], share)
    return gauge
