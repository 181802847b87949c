"""Converts a snapshot to Prometheus metrics."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from .. import __version__
from ..config.scale import Scale
from ..model import metrics
from ..model.counters import RECURSION_MISSES, RUNS, TIME, CounterKind
from ..model.histogram import Histogram
from ..model.metrics import Metric
from ..model.snapshot import Row, Snapshot

# The exported bucket indexes. Other buckets are merged into them, so no count is lost.
_PROGRAM_BUCKETS = range(4, 25)  # 16 ns to 17 ms
_FUNCTION_BUCKETS = range(6, 37)  # 64 ns to 69 s

_METRIC_BY_KIND = {
    CounterKind.RUNS: metrics.RUNS,
    CounterKind.RUN_SECONDS: metrics.RUN_SECONDS,
    CounterKind.CPU_SECONDS: metrics.CPU_SECONDS,
    CounterKind.RECURSION_MISSES: metrics.RECURSION_MISSES,
    CounterKind.LINK_MISSES: metrics.LINK_MISSES,
    CounterKind.OBSERVATIONS: metrics.OBSERVATIONS,
    CounterKind.SELF_EVENTS: metrics.SELF_EVENTS,
    CounterKind.EVENTS: metrics.EVENTS,
    CounterKind.EVENT_RUNS: metrics.EVENT_RUNS,
    CounterKind.DISCARDED: metrics.DISCARDED,
}

_FILTER_METRIC_BY_KIND = {
    CounterKind.RUNS: metrics.FILTER_RUNS,
    CounterKind.DROPPED: metrics.FILTER_DROPPED,
    CounterKind.RUN_SECONDS: metrics.FILTER_RUN_SECONDS,
    CounterKind.EVENTS: metrics.FILTER_EVENTS,
}


class SnapshotCollector(Collector):
    def __init__(self, get_snapshot: Callable[[], Snapshot]) -> None:
        self._get_snapshot = get_snapshot

    def describe(self) -> Iterable[Family]:
        return list(_Families())

    def collect(self) -> Iterator[Family]:
        snapshot, families = self._get_snapshot(), _Families()
        for row in snapshot.rows:
            _add_program(families, row)
        _add_costs(families, snapshot)
        _add_functions(families, snapshot)
        _add_host(families, snapshot)
        _add_maps(families, snapshot)
        return (family for family in families if family.samples)


class _Families:
    """Stores raw values, and builds the samples of one family at a time to save memory."""

    def __init__(self) -> None:
        self._series = defaultdict[Metric, dict[tuple[str, ...], float]](dict)
        self._series.update((metric, {}) for metric in metrics.METRICS)
        self._histograms: dict[str, list[tuple[tuple[str, ...], Histogram, range]]]
        self._histograms = defaultdict(list)

    def add(self, metric: Metric, value: float, *labels: str) -> None:
        self._series[metric][labels] = value

    def add_histogram(
        self, metric: Metric, histogram: Histogram, buckets: range, *labels: str
    ) -> None:
        self._histograms[metric.name].append((labels, histogram, buckets))

    def __iter__(self) -> Iterator[Family]:
        for metric, values in self._series.items():
            name, keys = metric.name, metric.labels
            family = Family(name.removesuffix("_total"), metric.help, metric.type)
            family.samples = [
                Sample(name, dict(zip(keys, labels, strict=False)), value)
                for labels, value in values.items()
            ]
            for labels, histogram, buckets in self._histograms[name]:
                _add_histogram(family, dict(zip(keys, labels, strict=False)), histogram, buckets)
            yield family


def _add_histogram(
    family: Family, labels: dict[str, str], histogram: Histogram, buckets: range
) -> None:
    cumulative, count = histogram.get_cumulative_counts(buckets.stop), histogram.count
    edges = {repr(Scale().get_edge(index) / 1e9): cumulative[index] for index in buckets}
    for edge, cumulative_count in (edges | {"+Inf": count}).items():
        family.add_sample(f"{family.name}_bucket", labels | {"le": edge}, cumulative_count)
    family.add_sample(f"{family.name}_count", labels, count)
    family.add_sample(f"{family.name}_sum", labels, histogram.seconds)


def _add_program(families: _Families, row: Row) -> None:
    add = families.add
    program = str(row.identity.id or ""), row.identity.name, row.identity.type
    if row.members:
        add(metrics.INFO, 1, *program, row.method or "none", row.tag, row.owner, row.attached_to)
    if loaded := row.loaded:
        add(metrics.MEMORY, row.memory, *program)
    if row.identity.id is None:
        add(metrics.INSTANCES, len(loaded), *program)
        if loaded:
            add(metrics.NEWEST_ID, max(member.program.id for member in loaded), *program)
    for key, value in row.counters.items():
        if not key.filter and key.detail != TIME and key.kind in _METRIC_BY_KIND:
            add(_METRIC_BY_KIND[key.kind], value, *program, str(key.detail))
        elif key.filter and key.kind in _FILTER_METRIC_BY_KIND:
            add(_FILTER_METRIC_BY_KIND[key.kind], value, *program, key.filter, str(key.detail))
        elif key.kind is CounterKind.BUCKET_SECONDS:
            metric = metrics.FILTER_DURATION if key.filter else metrics.DURATION
            histogram = Histogram.from_counters(row.counters, key.filter)
            families.add_histogram(metric, histogram, _PROGRAM_BUCKETS, *program, key.filter)
    for name in {name for member in loaded for name in member.refused_filters}:
        add(metrics.FILTER_REFUSED, 1, *program, name)
    for event, coverage in row.coverage.items():
        add(metrics.COVERAGE, coverage, *program, event)
    if any(member.unprobed or member.runs_absent for member in loaded):  # a cheap pre-check
        for reason in row.unprobed:
            add(metrics.UNPROBED, 1, *program, reason)
        for cause in row.runs_absent:
            add(metrics.RUNS_ABSENT, 1, *program, cause)
    if row.cpu_includes_callees:
        add(metrics.CPU_INCLUDES_CALLEES, 1, *program)
    if row.below_resolution:
        add(metrics.BELOW_RESOLUTION, 1, *program)


def _add_costs(families: _Families, snapshot: Snapshot) -> None:
    add, costs = families.add, snapshot.costs
    for hook, seconds in costs.hooks.items():
        add(metrics.HOOK_CPU_SECONDS, seconds, hook)
    for hook, part in costs.unseen.items():
        add(metrics.HOOK_UNSEEN, 1, hook, part)
    for labels, seconds in costs.owners.items():
        add(metrics.OWNER_CPU_SECONDS, seconds, *labels)
    for (cgroup, owner), seconds in costs.cgroups.items():
        add(metrics.CGROUP_CPU_SECONDS, seconds, cgroup, owner)
    if costs.cgroups_absent:
        add(metrics.CGROUPS_UNAVAILABLE, 1, costs.cgroups_absent.partition(";")[0])


def _add_functions(families: _Families, snapshot: Snapshot) -> None:
    for name, counters in snapshot.functions.items():
        families.add(metrics.FUNCTION_TIMED, bool(counters), name)
        if counters:
            families.add(metrics.FUNCTION_CALLS, counters[RUNS] + counters[RECURSION_MISSES], name)
            histogram = Histogram.from_counters(counters)
            families.add_histogram(metrics.FUNCTION_DURATION, histogram, _FUNCTION_BUCKETS, name)


def _add_maps(families: _Families, snapshot: Snapshot) -> None:
    add = families.add
    if snapshot.maps_unavailable:
        add(metrics.UNAVAILABLE, 1, "maps", snapshot.maps_unavailable)
    if not (report := snapshot.maps):
        return
    for row in report.rows:
        labels = str(row.id or ""), row.name, row.type
        add(metrics.MAP_INFO, 1, *labels, row.owner)
        for metric, value in (
            (metrics.MAP_MEMORY, row.memory),
            (metrics.MAP_ENTRIES, row.entries),
            (metrics.MAP_MAX_ENTRIES, row.max_entries),
            (metrics.MAP_FILL, row.fill),
        ):
            if value is not None:
                add(metric, value, *labels)
    for owner, memory in report.owners.items():
        for part, byte_count in memory._asdict().items():
            if byte_count:
                add(metrics.OWNER_MEMORY, byte_count, owner, part)
    for reason, count in report.uncounted.items():
        add(metrics.MAPS_UNCOUNTED, count, reason)
    add(metrics.MAPS, report.loaded)
    add(metrics.MAPS_OVER_CAP, report.over_cap)
    add(metrics.MAPS_UNREAD, report.unread)
    add(metrics.MAPS_NOMINAL, report.nominal)
    add(metrics.MAPS_AGE, time.monotonic() - report.read_at)


def _add_host(families: _Families, snapshot: Snapshot) -> None:
    add = families.add
    for event, supported in snapshot.supported.items():
        add(metrics.EVENT_SUPPORTED, supported, event)
    for metric, value, labels in snapshot.series:
        add(metric, value, *labels)
    for method, reason in snapshot.unavailable.items():
        add(metrics.UNAVAILABLE, 1, method, reason)
    for method, seconds in snapshot.overhead.items():
        add(metrics.OVERHEAD, seconds, method)
    for (method, event), estimate in snapshot.subtracted.items():
        if event == TIME:
            add(metrics.SUBTRACTED_SECONDS, estimate.value / 1e9, method)
            add(metrics.SUBTRACTED_SECONDS_ERROR, estimate.error / 1e9, method)
        else:
            add(metrics.SUBTRACTED_EVENTS, estimate.value, event)
            add(metrics.SUBTRACTED_EVENTS_ERROR, estimate.error, event)
    add(metrics.ONLINE_CPUS, snapshot.online_cpus)
    add(metrics.SKIPPED_CPUS, snapshot.skipped_cpus)
    add(metrics.OVER_CAP, snapshot.programs_over_cap)
    add(metrics.BUDGET, snapshot.budget)
    add(metrics.COLLECTION_SECONDS, snapshot.collection_seconds)
    add(metrics.COLLECTION_AGE, time.monotonic() - snapshot.taken_at)
    add(metrics.BUILD, 1, __version__)
