"""Builds a snapshot's row: which totals are present, and which of them are estimates."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from ...model.counters import (
    CPU,
    CPU_SECONDS,
    RECURSION_MISSES,
    RUN_SECONDS,
    RUNS,
    TIME,
    TIMED_RUNS,
    CounterKey,
    CounterKind,
    Counters,
    Method,
    get_per_run,
)
from ...model.snapshot import Identity, ProgramStatus, Row

_RUN_KINDS = {CounterKind.RUNS, CounterKind.RUN_SECONDS}
_SELECTION_KINDS = {CounterKind.BUCKET, CounterKind.BUCKET_SECONDS, CounterKind.DISCARDED}
_EVENT_KINDS = {CounterKind.EVENTS, CounterKind.EVENT_RUNS, CounterKind.MEASURED_RUNS}
_PROBE_KINDS = {CounterKind.ENDED_RUNS, CounterKind.DROPPED, *_EVENT_KINDS, *_SELECTION_KINDS}


def build_row(
    identity: Identity,
    members: tuple[ProgramStatus, ...],
    totals: Counters,
    latest_deltas: Mapping[CounterKey, float],
) -> Row:
    """`latest_deltas` are the last increases that included timed runs."""
    present = _select_counters(totals, members) if members else {}
    if not any(member.loaded for member in members):
        # No total can rise any more, so a flat counter is right.
        present |= {key: total for key, total in totals.items() if total or key == RUNS}
    error = max((m.subtracted[TIME].error for m in members if m.subtracted), default=0.0)
    nanoseconds = get_per_run(latest_deltas) if latest_deltas else None
    return Row(
        identity,
        members,
        present,
        below_resolution=nanoseconds is not None and nanoseconds <= error,
        frozen={key: totals[key] for key in totals.keys() - present.keys()},
        estimated=find_estimates(members),
    )


def find_estimates(members: Sequence[ProgramStatus]) -> frozenset[str]:
    """Return the quantities that are scaled up or sampled: runs, `TIME`, `CPU` and events."""
    names = {name for member in members for name, share in member.coverage.items() if share < 1}
    if TIME in names or any(member.sources.cpu is Method.SAMPLE for member in members):
        names.add(CPU)
    return frozenset(names)


def _select_counters(totals: Counters, members: Sequence[ProgramStatus]) -> Counters:
    """Omit the totals that no method increments now, since a flat counter would mean "idle"."""
    run_methods, cpu_methods = map(set, zip(*(member.sources for member in members), strict=True))
    counters: Counters = {}
    if Method.KERNEL in run_methods:
        counters = {RUNS: 0.0, RUN_SECONDS: 0.0}
        if Method.KERNEL in cpu_methods:
            counters[CPU_SECONDS] = 0.0
    if any(member.counts_misses for member in members):
        counters[RECURSION_MISSES] = 0.0
    counters |= totals
    has_runs = run_methods != {None}
    hidden_kinds = set() if has_runs else set(_RUN_KINDS)
    if cpu_methods == {None} or not (has_runs or totals.get(CPU_SECONDS)):
        hidden_kinds.add(CounterKind.CPU_SECONDS)
    if Method.PROBE not in run_methods:
        hidden_kinds |= _PROBE_KINDS
        return {
            key: total
            for key, total in counters.items()
            if (key == TIMED_RUNS and has_runs) or not (key.kind in hidden_kinds or key.filter)
        }
    if not any(member.selected for member in members):  # The probe is another measurement's.
        hidden_kinds |= _SELECTION_KINDS
    if hidden_kinds:
        counters = {key: total for key, total in counters.items() if key.kind not in hidden_kinds}
    for key in _find_unmeasured_keys(totals, {e for member in members for e in member.events}):
        counters.pop(key, None)
    if RUN_SECONDS not in counters and cpu_methods == {Method.PROBE}:
        counters.pop(CPU_SECONDS, None)
    return counters


def _find_unmeasured_keys(totals: Counters, events: Collection[str]) -> Iterator[CounterKey]:
    """Yield the keys of events that are no longer in `events`, or were read on no ended run."""
    for key, run_count in totals.items():
        if key.kind is not CounterKind.EVENT_RUNS:
            continue
        if key.detail not in events:
            yield from (key._replace(kind=kind) for kind in _EVENT_KINDS)
        elif not run_count and totals.get(
            CounterKey(CounterKind.ENDED_RUNS, "", key.filter, key.cpu)
        ):
            if key.detail == TIME:
                yield key._replace(kind=CounterKind.RUN_SECONDS, detail="")
                yield key._replace(kind=CounterKind.BUCKET_SECONDS, detail="")
            else:
                yield key._replace(kind=CounterKind.EVENTS)
