"""Polls the probes' run counts, and sums the overhead of those runs."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping

from ...discover.host import Host
from .factories import Factories
from .probe import Probe

_MIN_POLL_SECONDS = 0.1
_POLL_SHARE = 0.003  # of the daemon's time, for polling between collections


class ProbePoller:
    def __init__(self, probes: Mapping[int, Probe], factories: Factories, host: Host) -> None:
        self._probes, self._factories, self._attachments = probes, factories, host.attachments
        self.overhead_seconds = self._polled_at = self._poll_seconds = 0.0
        self.nested_seconds = defaultdict[int, float](float)  # inside unprobed programs, by id

    def poll_all(self) -> None:
        self._polled_at, cpu_time = time.monotonic(), time.thread_time()
        self._poll_probes(self._probes)
        self._poll_seconds = time.thread_time() - cpu_time

    def poll_if_due(self, busy_ids: Collection[int]) -> None:
        """With hundreds of probes on many CPUs, most calls poll only `busy_ids`."""
        age = time.monotonic() - self._polled_at
        if age > max(_MIN_POLL_SECONDS, self._poll_seconds / _POLL_SHARE):
            self.poll_all()
        elif age > _MIN_POLL_SECONDS:
            self._poll_probes(self._probes.keys() & busy_ids)

    def _poll_probes(self, program_ids: Collection[int]) -> None:
        for program_id in program_ids:
            probe = self._probes[program_id]
            runs, measured = probe.poll()
            fixed, reading = probe.factory.get_costs()
            self.overhead_seconds += runs * fixed + measured * reading
            # A probe on an extension runs inside its caller, from whose time it is subtracted.
            is_nested = runs and probe.program.type == "ext"
            for caller_id in self._attachments.get_callers(program_id) if is_nested else ():
                # The kernel times the probe's programs whenever it times the caller.
                caller = self._probes.get(caller_id)
                fixed, reading = probe.factory.get_costs(self._factories.is_timed or not caller)
                if caller:
                    caller.nested_seconds += runs * fixed + measured * reading
                else:
                    self.nested_seconds[caller_id] += runs * fixed + measured * reading
