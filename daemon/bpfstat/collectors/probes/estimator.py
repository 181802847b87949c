"""Turns the deltas of a probe's accumulators into counters."""

from collections.abc import Collection, Mapping
from functools import lru_cache

import numpy as np

from ...model.counters import TIME, CounterKey, CounterKind, Counters
from ...model.snapshot import Estimate
from ..accumulators import Deltas
from ..arithmetic import Floats, scale_up, subtract_overhead
from .factory import ProbeFactory

DISCARDS = ("nested", "preempted", "unpaired", "unreadable")


class Estimator:
    """Carries unmeasured runs forward until there is a measurement to scale to them."""

    def __init__(
        self, factory: ProbeFactory, labels: Collection[str], per_cpu: bool, filter_name: str = ""
    ) -> None:
        self._factory, self._filter = factory, filter_name
        self._cpus = range(factory.applies.shape[1] * per_cpu)
        self._rows = {label: row for row, label in enumerate(factory.events) if label in labels}
        self._unscaled_runs: Floats | float = 0.0
        self.coverage: dict[str, float] = {}

    def get_zero_counters(self) -> Counters:
        labels, histogram_sum = tuple(self._rows), CounterKey(CounterKind.BUCKET_SECONDS)
        keys = [key for cpu in (None, *self._cpus) for key in _get_keys(labels, self._filter, cpu)]
        return dict.fromkeys((*keys, histogram_sum._replace(filter=self._filter)), 0.0)

    def get_counters(
        self, deltas: Deltas, runs: Floats, unmeasured: Floats, overheads: Mapping[str, Estimate]
    ) -> Counters:
        factory, sums = self._factory, deltas.sums
        amounts = np.array(
            [sums["ns"], *deltas.counters[0], *[sums["switches"]] * factory.switch_rows]
        )
        measured = self._get_running_shares(deltas) * sums["measured"]
        # A context switch invalidates a run's other readings, but is itself counted.
        measured[len(factory.labels) :] += sums["preempted"]
        ended = sums["measured"] + unmeasured
        expected = factory.applies * ended
        pending_runs = self._unscaled_runs + expected
        scaled = scale_up(amounts, measured, pending_runs)
        self._unscaled_runs = pending_runs - scaled.runs

        table = np.concatenate([*scaled, measured, expected, [runs, ended, sums["dropped"]]])
        totals = table.sum(axis=1).tolist()
        counters = self._build_counters(totals, overheads, None)
        for cpu in self._cpus:
            counters |= self._build_counters(table[:, cpu].tolist(), overheads, cpu)

        _, accounted, measured_runs, expected_runs = self._split_column(totals)
        seconds = counters[CounterKey(CounterKind.RUN_SECONDS, "", self._filter)]
        counters[CounterKey(CounterKind.BUCKET_SECONDS, "", self._filter)] = seconds
        weight = accounted[0] / measured_runs[0] if measured_runs[0] else 1.0
        for index, count in deltas.buckets.items():
            counters[CounterKey(CounterKind.BUCKET, index, self._filter)] = count * weight
        for label, row in self._rows.items():
            if expected_runs[row]:
                self.coverage[label] = min(measured_runs[row] / expected_runs[row], 1.0)
        return counters

    def _get_running_shares(self, deltas: Deltas) -> Floats:
        """Return for each event and CPU the share of the measured runs during which it counted."""
        shares = self._factory.running  # over the whole interval, as a fallback
        if timers := self._factory.timers:
            rows, shares = list(timers), shares.copy()
            _, enabled, running = deltas.counters[:, list(timers.values())]
            # A counter that is timed by its progress has counted runs instead of nanoseconds.
            by_progress = [[i in self._factory.timed_by_progress] for i in timers.values()]
            enabled = np.where(by_progress, deltas.sums["measured"], enabled)
            within_runs = np.minimum(running / np.maximum(enabled, 1), 1)
            shares[rows] = np.where((shares[rows] > 0) & (enabled > 0), within_runs, shares[rows])
        return shares

    def _split_column(self, column: list[float]) -> list[list[float]]:
        """Return the table's four parts that have a row for each event."""
        events = len(self._factory.events)
        return [column[part * events : (part + 1) * events] for part in range(4)]

    def _build_counters(
        self, column: list[float], overheads: Mapping[str, Estimate], cpu: int | None
    ) -> Counters:
        """Return the counters of `cpu`, or of all CPUs if it is None."""
        gross, accounted, measured, _ = self._split_column(column)
        values = column[-3:] if self._filter else column[-3:-1]
        for label, row in self._rows.items():
            overhead = overheads[label].value if label in overheads else 0.0
            amount = subtract_overhead(gross[row], accounted[row], overhead)
            values += amount / 1e9 if label == TIME else amount, accounted[row], measured[row]
        return dict(zip(_get_keys(tuple(self._rows), self._filter, cpu), values, strict=True))


@lru_cache(maxsize=4096)
def _get_keys(labels: tuple[str, ...], filter_name: str, cpu: int | None) -> list[CounterKey]:
    """All probes share these keys, which saves time and memory."""
    kinds = [(CounterKind.RUNS, ""), (CounterKind.ENDED_RUNS, "")]
    kinds += [(CounterKind.DROPPED, "")] * bool(filter_name)
    for label in labels:
        amount = (CounterKind.RUN_SECONDS, "") if label == TIME else (CounterKind.EVENTS, label)
        kinds += amount, (CounterKind.EVENT_RUNS, label), (CounterKind.MEASURED_RUNS, label)
    return [CounterKey(kind, detail, filter_name, cpu) for kind, detail in kinds]
