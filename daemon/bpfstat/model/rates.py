"""What programs, owners and cgroups cost now: the increase of their totals between snapshots."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from .costs import CostRates, Costs
from .counters import (
    CPU,
    CPU_SECONDS,
    RUNS,
    SAMPLES,
    TIME,
    CounterKey,
    CounterKind,
    Counters,
    Method,
    get_per_run,
    get_ratio,
)
from .display_value import ABSENT, BELOW_RESOLUTION, DisplayValue
from .interval import get_increase
from .snapshot import Identity, Row, Snapshot

HISTORY = 30  # No value is averaged over more intervals than this.
_MIN_IPC_SAMPLES = 100
_CPU_SAMPLES = 50  # A quiet program's CPU time is averaged over about this many samples.


class ProgramRates(NamedTuple):
    row: Row
    cpu_percent: DisplayValue  # One CPU is 100.
    runs_per_second: DisplayValue
    ns_per_run: DisplayValue
    ipc: DisplayValue
    per_run: dict[str, DisplayValue]  # by event
    history: tuple[float | None, ...]  # the CPU percentages, oldest first
    cpu_interval_count: int = 1  # `cpu_percent` is the mean of this many intervals

    @property
    def loaded(self) -> bool:
        return bool(self.row.loaded)

    @property
    def cpu_text(self) -> str:
        with_callees = self.row.cpu_includes_callees and self.cpu_percent.value is not None
        return str(self.cpu_percent) + "+" * with_callees

    @property
    def attached_text(self) -> str:
        return self.row.attached_to if self.loaded else "(unloaded)"


def sum_cpu_percent(programs: Iterable[ProgramRates], totals: CostRates) -> DisplayValue:
    """Return the CPU time of all programs and hooks."""
    return DisplayValue.sum(
        [*(program.cpu_percent for program in programs), *totals.hooks.values()]
    )


class _Point(NamedTuple):
    taken_at: float
    window_lag: float
    row: Row

    def is_counting(self, key: CounterKey) -> bool:
        # A sampled program has no CPU time until its first sample, which is an increase from 0.
        has_source = key == CPU_SECONDS and any(m.sources.cpu for m in self.row.members)
        return has_source or key in self.row.counters


class _RowHistory:
    """One row in the latest snapshots."""

    def __init__(self) -> None:
        self.points = deque[_Point](maxlen=HISTORY + 1)
        self.cpu_percents = deque[float | None](maxlen=HISTORY)
        self.windowed_interval_count = 0  # The last so many began and ended in windowed counting.
        self._was_windowed = False

    def append(self, point: _Point) -> None:
        if self.points:
            last, before = self.points[-1], self.points[-1].row.counters
            # Time and totals decrease only if the daemon or its host has restarted.
            has_decreased = any(n < before.get(key, 0) for key, n in point.row.counters.items())
            if point.taken_at < last.taken_at or has_decreased:
                self.points.clear()
        is_windowed = "runs" in point.row.estimated
        continues = is_windowed and self._was_windowed
        self.windowed_interval_count = self.windowed_interval_count + 1 if continues else 0
        # Counting may have only just begun at the first snapshot.
        self._was_windowed = is_windowed and bool(self.points)
        self.points.append(point)

    def get_increase(
        self, interval_count: int, key: CounterKey | None = None
    ) -> tuple[Counters, float]:
        """Return the increase and the seconds of the last intervals in which `key` was counted."""
        newest_first = list(self.points)[: -interval_count - 2 : -1]
        span = list(takewhile(lambda point: not key or point.is_counting(key), newest_first))
        if len(span) < 2:
            return {}, 0.0
        later, earlier = span[0], span[-1]
        seconds, lag = later.taken_at - earlier.taken_at, later.window_lag - earlier.window_lag
        return get_increase(earlier.row, later.row, seconds, lag), seconds

    def count_intervals(self, max_samples: int) -> int:
        """Count the last intervals that hold at most `max_samples`, so that bursts age out."""
        counts = [point.row.counters.get(SAMPLES, 0) for point in self.points]
        return max(sum(counts[-1] - count <= max_samples for count in counts[:-1]), 1)


class Rates:
    """Turns successive snapshots of one measurement into rates. The first gives no values."""

    def __init__(self) -> None:
        self._histories: dict[Identity, _RowHistory] = {}
        self._costs = deque[tuple[float, Costs]](maxlen=HISTORY + 1)  # each after its time
        self._previous: Snapshot | None = None

    def update(self, snapshot: Snapshot) -> tuple[list[ProgramRates], CostRates]:
        """The list has the loaded programs, and unloaded ones that appeared or ran meanwhile."""
        histories, programs, previous = {}, [], self._previous
        known_ids = {m.program.id for row in (previous or snapshot).rows for m in row.members}
        for row in snapshot.rows:
            history = histories[row.identity] = self._histories.get(row.identity) or _RowHistory()
            # A new row for a known program comes from regrouping, and began at an unknown time.
            is_new = not history.points and known_ids.isdisjoint(m.program.id for m in row.members)
            if previous and is_new:
                zeros = row._replace(counters=dict.fromkeys(row.counters, 0.0), frozen={})
                history.points.append(_Point(previous.taken_at, previous.window_lag, zeros))
            history.append(_Point(snapshot.taken_at, snapshot.window_lag, row))
            rates = _compute_rates(row, history)
            if rates.loaded or (previous and is_new) or _has_changed(history):
                programs.append(rates)
        if previous and snapshot.taken_at < previous.taken_at:
            self._costs.clear()
        self._costs.append((snapshot.taken_at, snapshot.costs))
        self._histories, self._previous = histories, snapshot
        return programs, self._compute_cost_rates(programs)

    def _compute_cost_rates(self, programs: list[ProgramRates]) -> CostRates:
        """Cover the intervals of the largest contributor. For a hook, that is the last one."""
        exact_owners = {program.row.owner for program in programs}
        exact_owners -= {
            m.owner for p in programs if p.cpu_percent.estimated for m in p.row.members
        }

        def compute_mean(interval_count: int) -> CostRates:
            now, later = self._costs[-1]
            then, earlier = self._costs[max(len(self._costs) - 1 - interval_count, 0)]
            return CostRates.from_totals(earlier, later, now - then, exact_owners)

        latest = compute_mean(1)
        hooks_percent = DisplayValue.sum(latest.hooks.values()).value or 0
        top = max(programs, key=lambda program: program.cpu_percent.value or 0, default=None)
        if top and top.cpu_interval_count > 1 and (top.cpu_percent.value or 0) > hooks_percent:
            return compute_mean(top.cpu_interval_count)
        return latest


def _has_changed(history: _RowHistory) -> bool:
    points = history.points
    return len(points) > 1 and points[-1].row.totals != points[-2].row.totals


def _compute_rates(row: Row, history: _RowHistory) -> ProgramRates:
    def mark(value: float | None, *quantities: str) -> DisplayValue:
        return DisplayValue.from_value(value, not row.estimated.isdisjoint(quantities))

    # The interval in which windows began is only partly counted, and those before had less load.
    interval_count = min(max(history.windowed_interval_count, 1), HISTORY)
    counted, seconds = history.get_increase(interval_count, RUNS)
    runs = counted.get(RUNS)
    if runs == 0 and "runs" in row.estimated:  # Windows without a run prove nothing.
        runs = None
    ns_per_run = (
        BELOW_RESOLUTION if runs and row.below_resolution else mark(get_per_run(counted), TIME)
    )

    latest, _ = history.get_increase(1)
    is_sampled = any(member.sources.cpu is Method.SAMPLE for member in row.members)
    is_idle = runs == 0 and not latest.get(SAMPLES)
    if is_sampled or latest.get(SAMPLES):
        interval_count = 1 if is_idle else history.count_intervals(_CPU_SAMPLES)
    increase, cpu_span = history.get_increase(interval_count, CPU_SECONDS)
    percent = get_ratio(increase.get(CPU_SECONDS), cpu_span / 100)
    cpu = (
        DisplayValue.from_value(percent, estimated=False)
        if is_idle and not percent
        else mark(percent, CPU)
    )
    history.cpu_percents.append(cpu.value)
    if cpu.value == 0 and (runs or "runs" in row.estimated or row.runs_absent):
        # The program ran, or may have, so 0 would be false.
        cpu = BELOW_RESOLUTION if runs and not is_sampled else ABSENT

    names = [str(key.detail) for key in latest if key == CounterKey(CounterKind.EVENTS, key.detail)]
    events = {name: mark(get_per_run(latest, name), name) for name in names}
    if {"cycles", "instructions"} <= events.keys():
        probed_ipc = get_ratio(events["instructions"].value, events["cycles"].value)
        ipc = mark(probed_ipc, "cycles", "instructions")
    else:
        ipc = _compute_sampled_ipc(history)
    run_rate, cpu_percents = mark(get_ratio(runs, seconds), "runs"), tuple(history.cpu_percents)
    return ProgramRates(row, cpu, run_rate, ns_per_run, ipc, events, cpu_percents, interval_count)


def _compute_sampled_ipc(history: _RowHistory) -> DisplayValue:
    instructions, cycles = (
        CounterKey(CounterKind.SELF_EVENTS, event) for event in ("instructions", "cycles")
    )
    increase, _ = history.get_increase(HISTORY)
    if increase.get(SAMPLES, 0) < _MIN_IPC_SAMPLES:
        return ABSENT
    return DisplayValue.from_value(
        get_ratio(increase.get(instructions) or None, increase.get(cycles)), True
    )
