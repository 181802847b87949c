"""A group of counting perf events on every CPU."""

import errno
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np

from bpfskel.closing import Closing, ClosingStack
from bpfskel.perf import CounterValue, PerfEvent

from .. import cpus
from ..config.event import GROUP_FLAGS, Event, Group
from ..discover.cpu_state import PerCpu
from ..errors import RESOURCE_ERRNOS
from ..limits import require_spare_descriptors

log = logging.getLogger(__name__)

TRANSIENT_ERRNOS = RESOURCE_ERRNOS | {errno.EBUSY, errno.ENODEV}


def open_event(
    event: Event, cpu: int, leader: PerfEvent | None = None, pid: int = -1, **fields: int
) -> PerfEvent:
    """Raises FileNotFoundError if this kind of CPU lacks the event."""
    code = next((c for c in event.encodings if c.cpus is None or cpu in c.cpus), None)
    if not code:
        raise FileNotFoundError(errno.ENOENT, "no such event on this CPU")
    fields |= {"config1": code.config1, "config2": code.config2}
    flags = event.flags - GROUP_FLAGS if leader else event.flags

    def open_with(flags: frozenset[str]) -> PerfEvent:
        return PerfEvent(
            code.type, code.config, cpu=cpu, pid=pid, flags=flags, leader=leader, **fields
        )

    if not event.multiplexes or "exclude_host" in flags:
        return open_with(flags)
    # A counter that includes guests keeps virtual machines from getting a PMU of their own.
    try:
        return open_with(flags | {"exclude_guest"})
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return open_with(flags)


class _OpenGroup(ClosingStack):
    def __init__(self, events: dict[int, PerfEvent], stack: ExitStack) -> None:
        self.events, self._stack = events, stack  # by their index in the group
        self.last = CounterValue(0, 0, 0)  # of the leader


class CpuEvents(Closing):
    """`opened` is called with each new perf event, its index in the group, and its CPU."""

    def __init__(self, group: Group, opened: Callable[[PerfEvent, int, int], None]) -> None:
        self.group, self._on_open = group, opened
        self._groups = PerCpu(self._open_group)
        self.errors: dict[str, OSError] = {}  # the last one, by event
        self.supported = [False] * len(group)
        # The share of the time between the last two refreshes in which an event counted,
        # by CPU and index. It is 0 unless the event was open throughout.
        self.running = np.zeros((cpus.get_slot_count(), len(group)))

    def close(self) -> None:
        self._groups.close()

    def refresh(self, generations: Mapping[int, int], read_times: bool = False) -> bool:
        """Handle CPU hotplug, and return whether `running` is unchanged.

        Without `read_times`, which costs a cross-CPU call, an open event counts as running.
        """
        before = dict(self._groups)
        try:
            self._groups.update_cpus(generations)
        except OSError as error:
            log.debug("cannot open %s yet: %s", self.group[0].name, str(error))
        previous, self.running = self.running, np.zeros_like(self.running)
        for cpu, group in list(self._groups.items()):
            if group is before.get(cpu) and group.events:
                share = self._read_running_share(cpu, group) if read_times else 1.0
                for index in group.events:
                    self.running[cpu, index] = share
        return bool((previous == self.running).all())

    def _read_running_share(self, cpu: int, group: _OpenGroup) -> float:
        if not (value := next(iter(group.events.values())).read()):
            self._groups.discard(cpu)
            return 0.0
        before, group.last = group.last, value
        return min((value.running - before.running) / max(value.enabled - before.enabled, 1), 1.0)

    def _open_group(self, cpu: int) -> _OpenGroup:
        events: dict[int, PerfEvent] = {}
        with ExitStack() as stack:
            for index, event in enumerate(self.group):
                try:
                    leader = next(iter(events.values()), None)
                    events[index] = stack.enter_context(open_event(event, cpu, leader))
                    require_spare_descriptors(events[index].fd)
                    self._on_open(events[index], index, cpu)
                    self.supported[index] = True
                except OSError as error:
                    log.debug("cannot open %s on CPU %d: %s", event.name, cpu, str(error))
                    self.errors[event.label] = OSError(*error.args)  # without our frames
                    if error.errno in TRANSIENT_ERRNOS or index in events:
                        raise
            return _OpenGroup(events, stack.pop_all())
