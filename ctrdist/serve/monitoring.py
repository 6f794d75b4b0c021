"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ctrdist.serve.live import LiveBundle

_SECONDS = 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5


class ServerMetrics(Collector):
    def __init__(self, live: LiveBundle) -> None:
        self._live, self.registry = live, (own := CollectorRegistry())
        self.requests = Counter("ctrdist_requests", "Scoring requests", ["status"], registry=own)
        self.rows = Counter("ctrdist_rows", "Scored rows", registry=own)
        self.seconds = Histogram(
            "ctrdist_request_seconds", "Time to answer", buckets=_SECONDS, registry=own
        )
        self.uploads = Gauge("ctrdist_uploads", "Bodies that are being read", registry=own)
        self.queued = Gauge("ctrdist_queued", "Requests that wait for a thread", registry=own)
        ProcessCollector(registry=own)
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        model = self._live.model
        bundle = GaugeMetricFamily("ctrdist_bundle_info", "The served bundle", labels=["id"])
        bundle.add_metric([model.bundle_id], 1)
        yield bundle
        shares = model.predictor.drift.shares()
        for kind in ("unseen", "missing"):
            text = f"The share of {kind} values since the model was loaded"
            gauge = GaugeMetricFamily(f"ctrdist_{kind}_share", text, labels=["field"])
            for field, own in shares.items():
                if (share := getattr(own, kind)) is not None:
                    gauge.add_metric([field], share)
            yield gauge
        changes = CounterMetricFamily("ctrdist_bundle_changes", "New bundles", labels=["outcome"])
        for outcome, count in self._live.changes.items():
            changes.add_metric([outcome], count)
        yield changes
