"""Converts the counters of programs to the counts that `stat` prints."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..config.event import Event, EventSource
from .counters import (
    CPU_SECONDS,
    RUNS,
    TIME,
    TIMED_BY_KERNEL,
    CounterKey,
    CounterKind,
    get_per_run,
    get_ratio,
)
from .reasons import Reason
from .snapshot import ProgramStatus

DROPPED = Event("dropped", "dropped", EventSource.RUNS)  # the runs that a filter rejected


class Count(NamedTuple):
    """The count of one event. Every field is additive over programs and time. Time is in ns."""

    amount: float = 0.0  # scaled to all runs
    unscaled: float = 0.0
    runs: float = 0.0  # the runs that `amount` is scaled to; 0 if it comes from samples
    measured: float = 0.0  # the runs on which the event was read
    ns: float = 0.0  # the time in the programs
    sampled_ns: float = 0.0  # the part of `ns` that was estimated from samples
    error: float = 0.0  # the error of the overhead that was subtracted from `amount`

    @property
    def is_idle(self) -> bool:
        return not (self.runs or self.ns)

    @property
    def per_run(self) -> float | None:
        """Return the mean of `get_per_run` over the parts of this count, weighted by runs."""
        return None if self.sampled_ns else get_ratio(self.amount, self.runs)

    @property
    def share(self) -> float:
        """Return the fraction that was read and not estimated, which is perf's `pcnt-running`."""
        run_fraction = min(self.measured / self.runs, 1.0) if self.runs else 1.0
        return run_fraction * (1 - (get_ratio(self.sampled_ns, self.ns) or 0.0))

    @property
    def below_resolution(self) -> bool:
        return self.error > 0 and self.amount <= self.error


class Scope(NamedTuple):
    """The runs that a count covers."""

    cpu: int | None = None
    filter: str = ""
    some_cpus: bool = False  # the probes exclude some CPUs

    @property
    def covers_all_runs(self) -> bool:
        """Whether all runs are covered. Run statistics and samples cannot measure a subset."""
        return self == Scope()


def compute_count(
    event: Event, scope: Scope, status: ProgramStatus, counters: Mapping[CounterKey, float]
) -> Count | None:
    """Return one program's count, or None if a part of it is unknown."""

    def get_value(kind: CounterKind, detail: str = "") -> float:
        return counters.get(CounterKey(kind, detail, scope.filter, scope.cpu), 0.0)

    is_time, kernel_runs = event.source is EventSource.CLOCK, counters.get(TIMED_BY_KERNEL, 0.0)
    if RUNS not in counters:
        ns = counters.get(CPU_SECONDS, 0.0) * 1e9
        is_known = is_time and scope.covers_all_runs and CPU_SECONDS in counters
        return Count(ns, ns, ns=ns, sampled_ns=ns) if is_known else None
    if kernel_runs and not scope.covers_all_runs:
        return None

    runs = get_value(CounterKind.RUNS)
    ns = (get_per_run(counters, TIME, scope.filter, scope.cpu) or 0.0) * runs
    if event == DROPPED:
        return Count(get_value(CounterKind.DROPPED), get_value(CounterKind.DROPPED), ns=ns)
    if event.source is EventSource.RUNS:
        # Under a budget, the kernel's statistics are on for only a part of the time.
        measured = kernel_runs + get_value(CounterKind.ENDED_RUNS) if kernel_runs else runs
        return Count(runs, runs, runs, measured, ns)

    label = TIME if is_time else event.label
    if (per_run := get_per_run(counters, label, scope.filter, scope.cpu)) is None:
        return None if runs else Count()
    # A long run can end in an interval in which none began. An event of one kind of CPU, such as
    # cpu_core/cycles/, covers only the runs on those CPUs.
    if not runs or (len(event.encodings) == 1 and event.encodings[0].cpus):
        runs = get_value(CounterKind.EVENT_RUNS, label)
    measured = min(get_value(CounterKind.MEASURED_RUNS, label) + kernel_runs * is_time, runs)
    error = overhead.error * runs if (overhead := status.subtracted.get(label)) else 0.0
    return Count(per_run * runs, per_run * measured, runs, measured, ns, error=error)


def sum_counts(counts: Sequence[Count | None]) -> Count | None:
    """Return the sum, or None if any part is unknown."""
    known = [count for count in counts if count is not None]
    if not known or len(known) < len(counts):
        return None
    return Count(*map(math.fsum, zip(*known, strict=True)))


def average_counts(counts: Sequence[Count | None]) -> Count | None:
    total = sum_counts(counts)
    return total and Count(*(value / len(counts) for value in total))


def compute_standard_error(values: Sequence[float]) -> float:
    """Return the standard error of the mean, which perf shows as the deviation."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def select_summands(
    statuses: Mapping[int, ProgramStatus], has_run: Callable[[int], bool]
) -> list[int]:
    """Return the programs whose counts add up to the total, with nothing counted twice.

    A count includes tail calls and extensions, so such a program is left out if all its callers are
    selected. If only some are, its count cannot be separated from theirs, and the result is empty.
    """
    extensions = {id_ for id_, status in statuses.items() if status.program.type == "ext"}
    # Before Linux 5.13 the kernel does not report an extension's target, so it may be any program.
    untargeted = {id_ for id_ in extensions if not statuses[id_].callers}
    if statuses.keys() - extensions and any(map(has_run, untargeted)):
        return []
    callees = extensions - untargeted
    callees |= {id_ for id_, status in statuses.items() if status.unprobed is Reason.TAIL_CALLED}
    summand_ids, entries = [], statuses.keys() - callees
    for program_id in statuses:
        callers = _find_callers(program_id, statuses, callees)
        if program_id in callees and callers <= statuses.keys():
            continue
        if callers & entries:
            return []
        summand_ids.append(program_id)
    return summand_ids


def _find_callers(
    program_id: int, statuses: Mapping[int, ProgramStatus], callees: Collection[int]
) -> set[int]:
    """Return the programs that call `program_id`, directly or through other callees."""
    caller_ids: set[int] = set()
    pending = [program_id]
    while pending:
        if (callee_id := pending.pop()) in callees:
            pending += statuses[callee_id].callers - caller_ids
            caller_ids |= statuses[callee_id].callers
    return caller_ids
