"""What `/metrics` tells Prometheus."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from aotc.runtime.engine.usage import Usage

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_GAUGES = {
    "waiting": ("aotc_sequences_waiting", "Sequences in the queue, which have no place in a batch yet"),
    "running": ("aotc_sequences_running", "Sequences that are being generated"),
    "pages_total": ("aotc_kv_pages", "Pages in the KV store"),
    "pages_in_use": ("aotc_kv_pages_in_use", "Pages that running sequences hold"),
    "pages_cached": ("aotc_kv_pages_cached", "Free pages that still hold a prefix"),
}
_COUNTERS = {
    "preemptions": ("aotc_preemptions", "Times that a sequence gave up its pages"),
    "prompt_tokens": ("aotc_prefix_cache_queries", "Tokens of prompts that the engine has started"),
    "cached_tokens": ("aotc_prefix_cache_hits", "Tokens of prompts that were found in the KV store"),
}


class Metrics:
    """The measures of one server."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"aotc_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        self.requests = Counter("aotc_requests", "Requests answered", ["route", "status"], registry=registry)
        self.queue = Gauge("aotc_queue_length", "Sequences or calls that are unfinished", registry=registry)
        self.prompt_tokens = Counter("aotc_prompt_tokens", "Tokens that requests gave", registry=registry)
        self.new_tokens = Counter("aotc_generated_tokens", "Tokens that requests got", registry=registry)
        self.first_token = seconds("time_to_first_token", "From a request's arrival to a first token")
        self.between_tokens = seconds("time_between_tokens", "The mean gap between one sequence's tokens")
        self.duration = seconds(
            "request_duration", "From a request's arrival to the end of the model's answer"
        )

    def watch_store(self, usage: Callable[[], "Usage"]) -> None:
        """Adds the numbers of a decoder's scheduler and KV store."""
        self.registry.register(_StoreCollector(usage))


class _StoreCollector(Collector):
    def __init__(self, usage: Callable[[], "Usage"]) -> None:
        self._usage = usage

    def collect(self) -> Iterator[Metric]:
        usage = self._usage()
        for field, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(name, text, getattr(usage, field))
        for field, (name, text) in _COUNTERS.items():
            yield CounterMetricFamily(name, text, getattr(usage, field))
        share = usage.pages_in_use / max(usage.pages_total, 1)
        yield GaugeMetricFamily("aotc_kv_cache_usage_ratio", "The share of pages that are in use", share)
