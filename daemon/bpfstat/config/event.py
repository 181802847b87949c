"""Defines an event whose name has been resolved."""

from enum import Enum, auto
from typing import NamedTuple


class EventSource(Enum):
    """The source from which a probe reads an event."""

    COUNTER = auto()  # a perf event
    CLOCK = auto()  # cpu-clock and task-clock: the time that every probe measures anyway
    SWITCHES = auto()  # context-switches: the task's own count, which also detects preemption
    RUNS = auto()


class Encoding(NamedTuple):
    """The fields of `perf_event_attr` that select an event on the CPUs of one PMU."""

    type: int
    config: int
    config1: int = 0
    config2: int = 0
    cpus: frozenset[int] | None = None  # None: every CPU


class Event(NamedTuple):
    name: str  # as `perf stat` would print it
    label: str  # the same for every alias, so that `cpu-cycles` and `cycles` are one series
    source: EventSource = EventSource.COUNTER
    encodings: tuple[Encoding, ...] = ()  # one for each kind of CPU; none if the host lacks it
    flags: frozenset[str] = frozenset()  # bits of `perf_event_attr`, by name
    multiplexes: bool = False
    entry: str = ""  # the event or group in the list of `-e` from which it comes


GROUP_FLAGS = frozenset({"pinned", "exclusive"})  # the kernel takes them from the leader alone

# A group's events are scheduled on the PMU together. An event outside braces is a group of one.
Group = tuple[Event, ...]
