"""A probe factory for each list of events in use, and the perf events that they share."""

import errno
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from bpfskel.closing import ClosingStack

from ...config.event import Group
from ...discover.kernel import Kernel
from ...errors import RESOURCE_ERRNOS
from ...model.reasons import Reason
from ..accumulators import get_max_counters
from ..base import Plan, UnavailableError
from ..calibration import RECALIBRATION_SECONDS
from ..filters import FilterEncoder
from ..guards import get_kernel_probe_blocker
from .counters import PerfCounters
from .factory import ProbeFactory
from .template import SharedResources

log = logging.getLogger(__name__)

Events = tuple[Group, ...]

_REFUSAL_ERRNOS = {errno.EPERM, errno.EOPNOTSUPP, 524}  # the last is the kernel's own ENOTSUPP


class Factories(dict[Events, ProbeFactory], ClosingStack):
    def __init__(self, kernel: Kernel | None) -> None:
        self._kernel, self._calibrated_at = kernel, time.monotonic()
        self.supported: dict[str, bool] = {}
        self.is_timed = self._has_created_factory = False  # see `EmptyProgram.is_timed`
        with ExitStack() as stack:
            self._counters = stack.enter_context(PerfCounters())
            self.encoder = stack.enter_context(FilterEncoder())
            stack.callback(self.keep_only, ())
            self._stack = stack.pop_all()

    def apply_plan(self, plan: Plan, has_probes: bool) -> None:
        # A dry run without events only checks whether this kernel supports probes.
        self._requested = [
            rule.events
            for config in plan.measurements.values()
            if not config.profile_stacks
            for rule in config.rules
            if rule.events or not config.dry_run or not self._has_created_factory
        ]
        self.encoder.set_cgroups(plan.measurements)
        try:
            self.create_missing(self._requested, plan.cpus.generations)
        except OSError:
            # One measurement's events must not close the others' probes. Attaching reports them.
            if not has_probes:
                raise
        self._has_created_factory |= bool(self)

    def close_unused(self, in_use: Iterable[Events]) -> None:
        if len(self) != len(set(self._requested)):
            self.keep_only([*self._requested, *in_use])

    def create_missing(self, requested: Iterable[Events], generations: Mapping[int, int]) -> None:
        """Creating the first factory tests whether this kernel supports probes."""
        opened = {e: self._counters.open(e, generations) for e in requested if e not in self}
        for events, counters in opened.items():
            self.supported |= {event.label: True for group in events for event in group}
            self.supported |= {counter.event.label: counter.supported for counter in counters}
        blocker = get_kernel_probe_blocker(self._kernel) if self._kernel else Reason.KERNEL_REFUSES
        if blocker or not self._kernel:
            raise UnavailableError(blocker)
        shared = SharedResources(self._kernel, self._counters.array, self.encoder)
        for events, counters in opened.items():
            for error in (e for counter in counters for e in counter.events.errors.values()):
                if error.errno in RESOURCE_ERRNOS:  # the event may still be supported
                    self.keep_only(self)
                    raise OSError(*error.args)
            if sum(counter.supported for counter in counters) > get_max_counters():
                raise OSError(errno.ENOMEM, f"a probe can read at most {get_max_counters()} events")
            try:
                self[events] = ProbeFactory(events, counters, shared)
            except OSError as error:
                if self or error.errno in {*RESOURCE_ERRNOS, errno.EAGAIN}:
                    raise
                level = logging.DEBUG if error.errno in _REFUSAL_ERRNOS else logging.WARNING
                log.log(level, "no probes on this kernel: %s", str(error))
                raise UnavailableError(Reason.KERNEL_REFUSES) from None
        if opened:
            self.refresh(generations)

    def keep_only(self, requested: Iterable[Events]) -> None:
        requested = set(requested)
        for events in self.keys() - requested:
            self.pop(events).close()
        self._counters.keep_only({c.events for factory in self.values() for c in factory.counters})
        labels = {event.label for events in requested for group in events for event in group}
        self.supported = {label: ok for label, ok in self.supported.items() if label in labels}

    def refresh(self, generations: Mapping[int, int]) -> bool:
        """Return whether probes can be read later, since the counters' state has not changed."""
        untimed = {group for factory in self.values() for group in factory.untimed_groups}
        unchanged = self._counters.refresh(generations, untimed)
        for factory in self.values():
            factory.update_counters()
        return unchanged and not untimed

    def calibrate_if_due(self) -> None:
        if is_due := time.monotonic() > self._calibrated_at + RECALIBRATION_SECONDS:
            self._calibrated_at = time.monotonic()
        for factory in self.values():
            if is_due or not factory.is_calibrated(self.is_timed):
                factory.calibrate()
