"""Histograms of durations, by the bucket layout of `struct scale`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from ..config.scale import Scale
from .counters import CounterKey, CounterKind


@dataclass(frozen=True)
class Histogram:
    counts: Mapping[int, float]  # by bucket
    seconds: float

    @classmethod
    def from_counters(
        cls, counters: Mapping[CounterKey, float], filter_name: str = ""
    ) -> Histogram:
        seconds = counters.get(CounterKey(CounterKind.BUCKET_SECONDS, filter=filter_name), 0.0)
        counts = {
            int(key.detail): count
            for key, count in counters.items()
            if key.kind is CounterKind.BUCKET and key.filter == filter_name
        }
        return cls(counts, seconds)

    @property
    def count(self) -> float:
        return sum(self.counts[bucket] for bucket in sorted(self.counts))

    def get_cumulative_counts(self, bucket_count: int) -> list[float]:
        return list(accumulate(self.counts.get(bucket, 0.0) for bucket in range(bucket_count)))

    def get_quantile(self, quantile: float, scale: Scale) -> float | None:
        """Return nanoseconds, interpolating linearly within a bucket as Prometheus does."""
        remaining = quantile * self.count
        for bucket in sorted(self.counts):
            if 0 < (count := self.counts[bucket]) >= remaining:
                low = scale.get_edge(bucket - 1) if bucket else 0
                return low + (scale.get_edge(bucket) - low) * remaining / count
            remaining -= count
        return None
