"""One probe serves all measurements. Each has its own view of the probe's accumulators."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from bpfskel.maps import Records

from ...config.event import EventSource, Group
from ...config.filters import Filter
from ...config.scale import NANOSECONDS, Scale
from ...config.settings import MeasurementConfig
from ...discover.selection import ProbePolicy
from ...model.counters import TIME, CounterKey, CounterKind, Counters, Method, add_counters
from ...model.program import Program
from ...model.snapshot import Estimate
from ..accumulators import Accumulators, Deltas, get_max_counters, get_max_filters
from .estimator import DISCARDS, Estimator
from .factory import ProbeFactory
from .pair import Slot

_DISCARDED = [CounterKey(CounterKind.DISCARDED, reason) for reason in DISCARDS]
_OBSERVATIONS = CounterKey(CounterKind.OBSERVATIONS, Method.PROBE)
_HISTOGRAM = (CounterKind.BUCKET, CounterKind.BUCKET_SECONDS)


class ProbeView(NamedTuple):
    """What one measurement requests from the probe on one program."""

    events: tuple[Group, ...]
    filters: Mapping[str, Filter]
    scale: Scale | None
    raw: bool
    cpus: frozenset[int] | None
    per_cpu: bool

    @classmethod
    def create(
        cls, measurement: MeasurementConfig, policy: ProbePolicy | None, program: Program
    ) -> ProbeView:
        """Without `policy`, read only runs and time: the kernel's statistics include the probe."""
        options = measurement.raw, measurement.cpus, measurement.per_cpu
        if not policy:
            return cls((), {}, None, *options)
        filters = {n: f for n, f in measurement.filters.items() if f.applies_to(program.type)}
        return cls(policy.events, filters, measurement.scale, *options)

    def get_slot(self, filter_name: str = "") -> Slot:
        return Slot(self.filters.get(filter_name), self.scale or NANOSECONDS, self.raw)


class ProbeConfig(NamedTuple):
    """The load-time parameters of a probe, which is replaced when they change."""

    events: tuple[Group, ...]
    slots: tuple[Slot, ...]

    @classmethod
    def from_views(cls, views: Iterable[ProbeView]) -> ProbeConfig:
        """Earlier `views` have priority. A view that would exceed the limits is omitted."""
        admitted: list[ProbeView] = []
        for view in views:
            if not admitted or cls._merge_views([*admitted, view]).is_within_limits:
                admitted.append(view)
        return cls._merge_views(admitted)

    @property
    def filters(self) -> int:
        return len(self.slots) - 1

    @property
    def is_within_limits(self) -> bool:
        counters = {e.label for g in self.events for e in g if e.source is EventSource.COUNTER}
        return self.filters <= get_max_filters() and len(counters) <= get_max_counters()

    @classmethod
    def _merge_views(cls, views: list[ProbeView]) -> ProbeConfig:
        histograms = [view.get_slot() for view in views if view.scale] or [Slot()]
        filters = [view.get_slot(name) for view in views for name in view.filters]
        events = dict.fromkeys(group for view in views for group in view.events)
        return cls(tuple(events), tuple(dict.fromkeys(histograms + filters)))


class ProbeState(NamedTuple):
    events: tuple[str, ...]  # those that are read, time among them
    coverage: Mapping[str, float]
    subtracted: Mapping[str, Estimate]
    is_complete: bool = True  # the probe has all that the view requests


class ViewReader:
    """Computes a view's counters, for those of its events and filters that the probe has."""

    def __init__(
        self,
        view: ProbeView,
        program: Program,
        factory: ProbeFactory,
        slots: Mapping[Slot, Records],
    ) -> None:
        self.view = view
        requested = {TIME, *(event.label for group in view.events for event in group)}
        # The kernel stops all hardware counters while it handles the overflow of one.
        unreadable = factory.multiplexed if program.type == "perf_event" else set()
        self._labels = tuple(label for label in factory.events if label in requested - unreadable)
        first, all_runs = next(iter(slots.items()))
        self._all_runs = Accumulators(all_runs, view.cpus)
        self._estimator = Estimator(factory, self._labels, view.per_cpu)
        self._has_histogram = bool(view.scale) and view.get_slot() in slots
        has_own_slot = self._has_histogram and view.get_slot() != first
        self._buckets = Accumulators(slots[view.get_slot()], view.cpus) if has_own_slot else None
        self._filters = [
            (
                Accumulators(slots[view.get_slot(name)], view.cpus),
                Estimator(factory, self._labels, view.per_cpu, name),
            )
            for name in view.filters
            if view.get_slot(name) in slots
        ]
        optional = [self._buckets] if self._buckets else []
        self._accumulators = [self._all_runs, *optional, *(a for a, _ in self._filters)]
        required = ProbeConfig.from_views([view])
        self._is_complete = set(required.events) <= set(factory.groups) and all(
            slot in slots for slot in required.slots[not view.scale :]
        )
        self._subtracted: Mapping[str, Estimate] = {}
        self.pending: Counters = {}
        self._add_pending(self._estimator.get_zero_counters() | dict.fromkeys(_DISCARDED, 0.0))
        for _, estimator in self._filters:
            self._add_pending(estimator.get_zero_counters())

    @property
    def state(self) -> ProbeState:
        coverage = {"runs": 1.0, **self._estimator.coverage}
        return ProbeState(self._labels, coverage, self._subtracted, self._is_complete)

    def has_changed(self) -> bool:
        return any(map(Accumulators.has_changed, self._accumulators))

    def capture(self) -> None:
        """Copy the accumulators for the next `read` or `restart`."""
        for accumulators in self._accumulators:
            accumulators.capture()

    def restart(self) -> None:
        """Drop what has been counted so far."""
        for accumulators in self._accumulators:
            if accumulators.has_changed():
                accumulators.read()

    def set_overheads(self, overheads: Mapping[str, Estimate]) -> None:
        labels = () if self.view.raw else self._labels
        self._subtracted = {label: overheads[label] for label in labels if label in overheads}

    def read(self, missed: int, is_subsampled: bool) -> None:
        """`missed` runs came while our entry program was running, so the kernel skipped it."""
        deltas = self._all_runs.read()
        if self._buckets:
            deltas = deltas._replace(buckets=self._buckets.read().buckets)
        filtered: list[tuple[Deltas, Estimator]] = [(a.read(), e) for a, e in self._filters]
        sums, totals = deltas.sums, deltas.get_totals()
        runs = sums["taken"] + sums["skipped"]
        unmeasured = sum((sums[reason] for reason in DISCARDS if totals[reason]), sums["skipped"])
        if missed:
            # The kernel does not say on which CPU that was.
            busiest = runs.argmax()
            totals["nested"] += missed
            for counts in (runs, unmeasured, *(d.sums["dropped"] for d, _ in filtered)):
                counts[busiest] += missed

        counters = self._estimator.get_counters(deltas, runs, unmeasured, self._subtracted)
        counters.update(zip(_DISCARDED, map(totals.__getitem__, DISCARDS), strict=True))
        if totals["measured"]:
            counters[_OBSERVATIONS] = totals["measured"]
        self._add_pending(counters)
        for matches, estimator in filtered:
            # Where the probe measured every run, a filter's can only differ by one in flight.
            gaps, matched = (unmeasured > 0) | is_subsampled, matches.sums
            unread = np.maximum(matched["taken"] - matched["measured"], 0) * gaps
            counters = estimator.get_counters(matches, matched["taken"], unread, self._subtracted)
            self._add_pending(counters)

    def inherit_pending(self, previous: ViewReader) -> None:
        """Take over the uncollected counters of the view that this one replaces."""
        old_filters = previous.view.filters
        names = {"", *(n for n, f in self.view.filters.items() if old_filters.get(n) == f)}
        add_counters(self.pending, {k: n for k, n in previous.pending.items() if k.filter in names})

    def _add_pending(self, counters: Counters) -> None:
        if not self._has_histogram:
            counters = {key: n for key, n in counters.items() if key.kind not in _HISTOGRAM}
        add_counters(self.pending, counters)
