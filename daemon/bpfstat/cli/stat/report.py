"""Builds the lines of `stat`: one for each event, and optionally for each program and CPU."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...config.event import Event, EventSource
from ...model.counters import CPU_SECONDS, RUNS, TIME, Counters, get_ratio
from ...model.counts import (
    DROPPED,
    Count,
    Scope,
    average_counts,
    compute_count,
    compute_standard_error,
    select_summands,
    sum_counts,
)
from ...model.derived import WALL, DerivedMetric, MetricForm, derive_metrics
from ...model.snapshot import ProgramStatus

NOT_COUNTED, NOT_SUPPORTED = "<not counted>", "<not supported>"
_CLOCK = Event("", TIME, EventSource.CLOCK)


class Period(NamedTuple):
    """An interval or a repetition. A program that was not loaded during it may be missing."""

    counters: Mapping[int, Counters]  # by program id
    seconds: float

    def has_run(self, program_id: int) -> bool:
        return any(map(self.counters.get(program_id, {}).get, (RUNS, CPU_SECONDS)))


class PerRunCost(NamedTuple):
    name: str  # an event's name, or "ns"
    amount: float
    error: float  # the error of the overhead that was subtracted
    standard_error: float | None  # between repetitions; None if fewer than two had runs
    below_resolution: bool


class StatLine(NamedTuple):
    event: Event
    status: ProgramStatus | None  # None for a sum of programs
    cpu: int | None
    value: float | str  # a count, a time in milliseconds, or the reason why there is neither
    counted: Count = Count()
    deviation: float = 0.0  # between repetitions, in percent
    derived: Sequence[DerivedMetric] = ()
    cost: PerRunCost | None = None
    costs: Sequence[PerRunCost] = ()  # on the line of runs: time first, then the other events
    includes: str = ""  # the callees whose cost is in the count: "tail calls" or "extensions"


class Reporter(NamedTuple):
    events: Sequence[Event]
    scopes: Sequence[Scope] = (Scope(),)
    per_program: bool = False
    scale: bool = True

    def build_lines(
        self,
        periods: Sequence[Period],
        statuses: Mapping[int, ProgramStatus],
        supported: Mapping[str, bool],
    ) -> Iterator[StatLine]:
        """Yield the lines of one period, or of the mean of several repetitions."""
        if self.per_program:
            rows = _join_reloads(periods, statuses)
        else:
            ids = select_summands(statuses, lambda i: any(p.has_run(i) for p in periods))
            rows = [[statuses[i] for i in ids]]
        extended_ids = {i for s in statuses.values() if s.program.type == "ext" for i in s.callers}
        for members in rows:
            status, includes = None, ""
            if self.per_program:
                status = max(reversed(members), key=lambda member: bool(member.owner))
                includes = "extensions" if status.program.id in extended_ids else ""
                includes = "tail calls" if status.program.program_arrays else includes
            blocks = [
                self._build_block(periods, members, scope, supported, status, includes)
                for scope in self.scopes
            ]
            for event_lines in zip(*blocks, strict=True):
                yield from event_lines

    def _build_block(
        self,
        periods: Sequence[Period],
        members: Sequence[ProgramStatus],
        scope: Scope,
        supported: Mapping[str, bool],
        status: ProgramStatus | None,
        includes: str,
    ) -> list[StatLine]:
        def count_in_period(event: Event, period: Period) -> Count | None:
            counts: list[Count | None] = []
            for member in members:
                counters = period.counters.get(member.program.id)
                # A program adds nothing to a sum before it is loaded or after it is unloaded.
                if counters is None or (len(members) > 1 and not (member.loaded or counters)):
                    counts.append(Count())
                else:
                    counts.append(compute_count(event, scope, member, counters))
            return sum_counts(counts)

        events = [event for event in self.events if supported.get(event.label, True)]
        repeats = {e: [count_in_period(e, period) for period in periods] for e in (_CLOCK, *events)}
        counts = {
            event: count
            for event, period_counts in repeats.items()
            if (count := average_counts(period_counts))
            and (event.source is EventSource.RUNS or not count.is_idle)
        }
        costs = {e: cost for e in counts if (cost := _compute_cost(e, counts[e], repeats[e]))}
        # Ratios come from scaled amounts, since two events are seldom measured on the same runs.
        bases = {
            _get_label(event): count.amount
            for event, count in counts.items()
            if event in events and not count.below_resolution
        }
        bases[WALL] = 1e9 * sum(period.seconds for period in periods) / len(periods)

        def build_line(event: Event) -> StatLine:
            if (count := counts.get(event)) is None:
                marker = NOT_COUNTED if event in repeats else NOT_SUPPORTED
                return StatLine(event, status, scope.cpu, marker)
            values = [self._get_value(event, c) for c in repeats[event] if c]
            value = self._get_value(event, count)
            deviation = get_ratio(100 * compute_standard_error(values), value) or 0.0
            line = StatLine(event, status, scope.cpu, value, count, deviation)
            if event == DROPPED:
                return line
            if event.source is EventSource.RUNS:
                time_cost = [costs[_CLOCK]] if _CLOCK in costs else []
                ratios = [
                    DerivedMetric(c.amount, "ns per run", MetricForm.RATIO) for c in time_cost
                ]
                event_costs = [costs[e] for e in costs if e.source is EventSource.COUNTER]
                return line._replace(derived=ratios, costs=time_cost + event_costs)
            derived = derive_metrics(_get_label(event), count.amount, bases)
            included = "" if count.sampled_ns else includes
            if event.source is EventSource.CLOCK:
                # The ratio's unit is the only free text that all of perf's layouts have.
                derived = [
                    d._replace(unit=d.unit + _get_time_suffix(count, included)) for d in derived
                ]
            return line._replace(derived=derived, cost=costs.get(event), includes=included)

        return [build_line(event) for event in self.events]

    def _get_value(self, event: Event, count: Count) -> float:
        amount = count.amount if self.scale else count.unscaled
        return amount / 1e6 if event.source is EventSource.CLOCK else amount


def _join_reloads(
    periods: Sequence[Period], statuses: Mapping[int, ProgramStatus]
) -> list[list[ProgramStatus]]:
    """Return the programs of each row. One that every repetition reloads has a single row."""
    active_periods = {
        i: [n for n, period in enumerate(periods) if period.has_run(i)] for i in statuses
    }

    def is_reload(new: ProgramStatus, old: ProgramStatus) -> bool:
        before, after = active_periods[old.program.id], active_periods[new.program.id]
        return (
            not old.loaded
            and len({old.owner, new.owner} - {""}) < 2
            and max(before, default=-1) < min(after, default=len(periods))
        )

    rows: dict[object, list[list[ProgramStatus]]] = {}
    for program_id, status in sorted(statuses.items()):
        program = status.program
        key = (program.name, program.type, program.tag) if len(periods) > 1 else program_id
        candidates = rows.setdefault(key, [])
        if row := next(
            (row for row in candidates if all(is_reload(status, old) for old in row)), None
        ):
            row.append(status)
        else:
            candidates.append([status])
    return [row for candidates in rows.values() for row in candidates]


def _get_time_suffix(count: Count, includes: str) -> str:
    if count.sampled_ns:
        return " (partly sampled)" if count.runs else " (sampled self time)"
    return f" (with {includes})" if includes else ""


def _get_label(event: Event) -> str:
    return TIME if event.source is EventSource.CLOCK else event.label


def _compute_cost(event: Event, count: Count, repeats: Sequence[Count | None]) -> PerRunCost | None:
    if count.per_run is None or event.source is EventSource.RUNS:
        return None
    name = "ns" if event.source is EventSource.CLOCK else event.name
    values = [c.per_run for c in repeats if c and c.per_run is not None]
    error = compute_standard_error(values) if len(values) > 1 else None
    return PerRunCost(name, count.per_run, count.error / count.runs, error, count.below_resolution)
