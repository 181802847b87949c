"""Additive counters. A counter that was not measured is missing, never 0."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import NamedTuple

TIME = "time"  # the pseudo-event for run time, wherever values are keyed by event
CPU = "(cpu)"  # the pseudo-event for CPU time; no real event can have this label


class Method(StrEnum):
    """Ordered from most to least accurate."""

    PROBE = auto()
    KERNEL = auto()
    SAMPLE = auto()


class CounterKind(StrEnum):
    RUNS = auto()
    RUN_SECONDS = auto()
    CPU_SECONDS = auto()
    RECURSION_MISSES = auto()
    LINK_MISSES = auto()
    OBSERVATIONS = auto()  # by method
    SELF_EVENTS = auto()  # by event
    ENDED_RUNS = auto()  # under a probe, whether they were measured or not
    EVENTS = auto()  # by event
    EVENT_RUNS = auto()  # by event: the runs that its count is scaled to
    MEASURED_RUNS = auto()  # by event: the runs on which it was read
    DISCARDED = auto()  # by reason
    BUCKET = auto()  # by index
    BUCKET_SECONDS = auto()  # the sum of the durations in the buckets
    DROPPED = auto()  # by a filter
    UNCOUNTED_RUNS = auto()  # by reason: observed runs that are missing from RUNS


class CounterKey(NamedTuple):
    kind: CounterKind
    detail: str | int = ""
    filter: str = ""
    cpu: int | None = None


Counters = dict[CounterKey, float]

RUNS = CounterKey(CounterKind.RUNS)
RUN_SECONDS = CounterKey(CounterKind.RUN_SECONDS)
CPU_SECONDS = CounterKey(CounterKind.CPU_SECONDS)
RECURSION_MISSES = CounterKey(CounterKind.RECURSION_MISSES)
LINK_MISSES = CounterKey(CounterKind.LINK_MISSES)
SAMPLES = CounterKey(CounterKind.OBSERVATIONS, Method.SAMPLE)
TIMED_RUNS = CounterKey(CounterKind.EVENT_RUNS, TIME)
TIMED_BY_KERNEL = CounterKey(CounterKind.OBSERVATIONS, Method.KERNEL)


def add_counters(total: Counters, delta: Mapping[CounterKey, float]) -> None:
    if not total:  # a frequent case, in which no key needs to be hashed
        total.update(delta)
        return
    for key, value in delta.items():
        total[key] = total.get(key, 0) + value


def subtract_counters(
    earlier: Mapping[CounterKey, float], later: Mapping[CounterKey, float]
) -> Counters:
    return {key: value - earlier.get(key, 0) for key, value in later.items()}


def get_per_run(
    counters: Mapping[CounterKey, float],
    event: str = TIME,
    filter_name: str = "",
    cpu: int | None = None,
) -> float | None:
    """Return an event's count for one run, or its time in nanoseconds. None if nothing ran."""
    # The count covers only the runs during which a method was measuring `event`.
    runs = counters.get(CounterKey(CounterKind.EVENT_RUNS, event, filter_name, cpu))
    if event != TIME:
        count = counters.get(CounterKey(CounterKind.EVENTS, event, filter_name, cpu))
        return get_ratio(count, runs)
    seconds = counters.get(CounterKey(CounterKind.RUN_SECONDS, "", filter_name, cpu))
    return get_ratio(seconds, runs and runs / 1e9)


def get_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None
