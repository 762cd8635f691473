"""A server's figures, for Prometheus. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdecode.engine.engine import Engine

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300
_OUTCOMES = "finished", "cancelled", "failed", "refused"
_GAUGES = {
    "running": "Outputs that have a row.",
    "waiting": "Outputs that wait for one.",
    "cache_usage": "The share of the KV cache that running requests hold.",
    "cache_tokens": "The size of the KV cache.",
}
_COUNTERS = {
    "tokens": "New tokens.",
    "prompt_tokens": "Tokens of the prompts that have been answered.",
    "cached_tokens": "Those of them that were found in the prefix cache.",
    "steps": "Steps of the engine.",
    "passes": "Passes of the model.",
    "preemptions": "Times that a request gave up its pages for another.",
    "waited_seconds": "Time for which the host only waited for the device.",
}


class Metrics(Collector):
    """Each server has a registry of its own, so that one process can run several."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.responses = Counter("pdecode_http_responses", "Responses.", ["status"], registry=self.registry)
        self.first_token = self._histogram("time_to_first_token", "From a stream's arrival to its first token.")
        self.latency = self._histogram("request", "From a request's arrival to the end of its answer.")
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        figures = self._engine.metrics()
        yield from (GaugeMetricFamily(f"pdecode_{name}", text, figures[name]) for name, text in _GAUGES.items())
        yield from (CounterMetricFamily(f"pdecode_{name}", text, figures[name]) for name, text in _COUNTERS.items())
        outputs = CounterMetricFamily("pdecode_outputs", "Outputs, by how they ended.", labels=["outcome"])
        for outcome in _OUTCOMES:
            outputs.add_metric([outcome], figures[outcome])
        yield outputs

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"pdecode_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
