"""Reads the probes' counters. A probe's counting starts and ends at a reading."""

import math
import time
from collections.abc import Mapping

from ...model.counters import Counters
from ...model.reasons import Reason
from .probe import Probe
from .views import ProbeState

_READ_SHARE = 0.003  # of the daemon's time, for reading between snapshots


class ProbeReader:
    def __init__(self, probes: dict[int, Probe]) -> None:
        self._probes, self._read_at = probes, 0.0
        self.final_states: dict[int, Mapping[int, ProbeState]] = {}  # of programs without an owner

    def read_starting_and_ending(
        self, starting_ids: set[int], ending_ids: set[int], reasons: Mapping[int, Reason | None]
    ) -> dict[int, dict[int, Counters]]:
        """Also close the probes of `ending_ids`. `reasons` has a key for each selected program."""
        probes, unprobed_ids = self._probes, reasons.keys() - self._probes.keys()
        self.final_states = {i: s for i, s in self.final_states.items() if i in unprobed_ids}
        for program_id in starting_ids:
            probes[program_id].restart()
        counters = {i: probes[i].collect() for i in starting_ids | ending_ids}
        for program_id in ending_ids:
            if reasons.get(program_id) is Reason.OWNER_GONE:
                self.final_states[program_id] = probes[program_id].states
            probes.pop(program_id).close()
        return counters

    def read_other_probes(self, counters: dict[int, dict[int, Counters]], may_defer: bool) -> None:
        """Add the probes that `counters` lacks, least recently read first."""
        now = time.monotonic()
        timeout, self._read_at = min(now - self._read_at, 2) * _READ_SHARE, now
        deadline = now + timeout if may_defer else math.inf
        for probe in sorted(self._probes.values(), key=lambda probe: probe.read_at):
            is_due = probe.may_wrap or time.monotonic() < deadline
            if is_due and probe.program.id not in counters and probe.has_new_counts:
                counters[probe.program.id] = probe.collect()
