"""Adds reload and `process_*` metrics to those of the snapshot."""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric as Family
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ..model.metrics import RELOAD_SUCCESSFUL, RELOAD_TIMESTAMP
from .prometheus import SnapshotCollector
from .snapshots import SnapshotCache
from .usage import Usage

# In the order of the fields of `Usage`.
_USAGE_METRICS = {
    "process_cpu_seconds_total": "CPU time of the collector and its exporters.",
    "process_virtual_memory_bytes": "Virtual memory of the collector and the exporter.",
    "process_resident_memory_bytes": "Resident memory of the collector and the exporter.",
    "process_open_fds": "Open file descriptors of the collector and the exporter.",
}


class DaemonCollector(SnapshotCollector):
    def __init__(self, cache: SnapshotCache) -> None:
        super().__init__(cache.get_snapshot)
        self._cache = cache

    def describe(self) -> Iterable[Family]:
        return [*super().describe(), *self._build_families(Usage(0, 0, 0, 0))]

    def collect(self) -> Iterator[Family]:
        yield from super().collect()
        yield from self._build_families(self._cache.state.usage)

    def _build_families(self, collector: Usage) -> Iterator[Family]:
        state = self._cache.state
        for name, help_text, value in (
            (RELOAD_SUCCESSFUL.name, RELOAD_SUCCESSFUL.help, state.reload_succeeded),
            (RELOAD_TIMESTAMP.name, RELOAD_TIMESTAMP.help, state.reloaded_at),
            ("process_start_time_seconds", "The collector's start time.", state.started_at),
            ("process_max_fds", "The collector's limit on file descriptors.", state.max_fds),
        ):
            yield GaugeMetricFamily(name, help_text, value)
        exporter = Usage.read_current_process()
        for name, peer, own in zip(_USAGE_METRICS, collector, exporter, strict=True):
            if peer is not None and own is not None:
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                yield family(name, _USAGE_METRICS[name], peer + own)
