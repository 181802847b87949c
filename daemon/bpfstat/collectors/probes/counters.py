"""The perf events that probes read: opened once on each CPU, and shared by all of them."""

import errno
from collections.abc import Collection, Mapping
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfskel.closing import Closing
from bpfskel.maps import PERF_EVENT_ARRAY, Map
from bpfskel.perf import CPU_CYCLES, INSTRUCTIONS, TYPE_HARDWARE, PerfEvent

from ... import cpus
from ...config.event import GROUP_FLAGS, Event, EventSource, Group
from ..cpu_events import CpuEvents

MAX_EVENTS = 64  # across all rules
_MAX_SLOTS = 2 * MAX_EVENTS  # since old and new events are open together for a while
_PARTIAL_COUNT_FLAGS = {"exclude_kernel", "exclude_host", "exclude_idle"}


class PerfCounter(NamedTuple):
    event: Event
    first_slot: int  # CPU 0's index in the array of perf events
    events: CpuEvents  # its group's
    member: int  # its index in the group

    @property
    def multiplexes(self) -> bool:
        return any(event.multiplexes for event in self.events.group)

    @property
    def always_advances(self) -> bool:
        """Return whether it counts something in every run for which it is on the PMU."""
        generic = {(code.type, code.config & 0xFFFFFFFF) for code in self.event.encodings}
        basic = {(TYPE_HARDWARE, CPU_CYCLES), (TYPE_HARDWARE, INSTRUCTIONS)}
        return generic <= basic and not self.event.flags & _PARTIAL_COUNT_FLAGS

    @property
    def supported(self) -> bool:
        return self.events.supported[self.member]

    @property
    def running(self) -> NDArray[np.float64]:
        return self.events.running[:, self.member]

    def applies_to(self, cpu: int) -> bool:
        """Return False on the other kind of CPU of a hybrid machine."""
        return any(code.cpus is None or cpu in code.cpus for code in self.event.encodings)


class PerfCounters(Closing):
    def __init__(self) -> None:
        self._cpu_slots = cpus.get_slot_count()
        self._groups: dict[Group, list[PerfCounter]] = {}
        self.array = Map.from_descriptors(
            PERF_EVENT_ARRAY, "bpfstat_events", _MAX_SLOTS * cpus.get_slot_count()
        )

    def close(self) -> None:
        self.keep_only(set())
        self.array.close()

    def open(self, groups: tuple[Group, ...], generations: Mapping[int, int]) -> list[PerfCounter]:
        """Return a counter for each distinct event that needs one, supported or not."""
        counters: dict[str, PerfCounter] = {}
        for group in groups:
            needed = {e.label: e for e in group if e.source is EventSource.COUNTER}
            if missing := tuple(event for event in needed.values() if event.label not in counters):
                # The first event carries the group's flags, but may not need a counter itself.
                flags = missing[0].flags | (group[0].flags & GROUP_FLAGS)
                missing = (missing[0]._replace(flags=flags), *missing[1:])
                counters |= {c.event.label: c for c in self._open_group(missing, generations)}
        return list(counters.values())

    def keep_only(self, in_use: set[CpuEvents]) -> None:
        for group, counters in list(self._groups.items()):
            if counters[0].events not in in_use:
                for counter in self._groups.pop(group):
                    for cpu in range(self._cpu_slots):
                        self.array.remove(counter.first_slot + cpu)
                counters[0].events.close()

    def refresh(self, generations: Mapping[int, int], untimed: Collection[CpuEvents]) -> bool:
        """Return whether nothing has changed. Probes do not learn when `untimed` groups ran."""
        unchanged = True
        for group, (first, *_) in self._groups.items():
            # Only reading a pinned event tells that it has been evicted from the PMU.
            read_times = first.events in untimed or "pinned" in group[0].flags
            unchanged &= first.events.refresh(generations, read_times)
        return unchanged

    def _open_group(self, group: Group, generations: Mapping[int, int]) -> list[PerfCounter]:
        if group not in self._groups:
            used = {c.first_slot for counters in self._groups.values() for c in counters}
            if len(used) + len(group) > _MAX_SLOTS:
                raise OSError(errno.ENOMEM, f"the event groups in use need over {_MAX_SLOTS} slots")
            free = (slot for slot in count(0, self._cpu_slots) if slot not in used)
            slots = list(islice(free, len(group)))

            def publish_event(event: PerfEvent, index: int, cpu: int) -> None:
                self.array.put(slots[index] + cpu, event)

            events = CpuEvents(group, publish_event)
            self._groups[group] = [PerfCounter(e, slots[i], events, i) for i, e in enumerate(group)]
            events.refresh(generations)
        return self._groups[group]
