"""Turns the kernel's cumulative counters into observations and rates."""

import math
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from bpfskel import loaded

from ...discover.listing import Listing
from ..arithmetic import compute_rate, subtract_overhead
from ..calibration import FUNCTION
from ..cpu_distribution import find_busiest_programs
from .calibrator import StatisticsCalibrator

_NEWEST_COUNT, _MIN_BATCH_SIZE, _BATCH_COUNT = 16, 64, 15


class Observation(NamedTuple):
    program_id: int
    runs: int
    seconds: float  # without our overhead
    span: float  # the seconds for which the kernel counted
    weight: float  # the factor that scales `span` to its stratum


class RunTracker:
    def __init__(self, calibrator: StatisticsCalibrator) -> None:
        self._calibrator = calibrator
        self.exact_since = math.inf  # by the clock of `Program.loaded_at`
        self.observations, self.misses = list[Observation](), Counter[int]()
        self.run_rates, self.time_rates = dict[int, float](), dict[int, float]()
        self.full_read_seconds = self.overhead_seconds = self._full_read_at = 0.0
        self._counts: dict[int, loaded.RunCounts | None] = {}
        self._read_at, self._poll_queue = dict[int, float](), deque[int]()

    @property
    def is_exact(self) -> bool:
        return self.exact_since < math.inf

    def update_programs(self, listing: Listing, is_first: bool) -> None:
        for program in listing.programs.values() if is_first else listing.added:
            # Timing a probe costs as much as timing any program. Calibration is excluded.
            subject = listing.programs.get(program.probe_target_id or program.id, program)
            if not (subject.own and subject.name == FUNCTION):
                # An older program's counts include runs from before `exact_since`.
                is_new = program.loaded_at > self.exact_since
                self._counts[program.id] = (0, 0, 0) if is_new else None
                self._read_at[program.id] = time.monotonic()
        for program in listing.removed:
            for table in (self._counts, self._read_at, self.run_rates, self.time_rates):
                table.pop(program.id, None)

    def poll_programs(self, busy_ids: Collection[int]) -> None:
        """Read the busiest and the newest programs, and the next round-robin batch."""
        if time.monotonic() > self._full_read_at + 0.1:
            queue, newest = self._poll_queue, islice(reversed(self._counts), _NEWEST_COUNT)
            if not queue:
                queue.extend(self._counts)
            size = min(max(_MIN_BATCH_SIZE, len(self._counts) // _BATCH_COUNT), len(queue))
            batch = [queue.popleft() for _ in range(size)]
            self.read_programs({*busy_ids, *find_busiest_programs(self.run_rates), *newest, *batch})

    def read_programs(self, program_ids: Collection[int] | None = None) -> None:
        """Read `program_ids`, or all. Their runs are recorded only while `is_exact`."""
        now, run_rates, time_rates = time.monotonic(), self.run_rates, self.time_rates
        read_ids = self._counts.keys() if program_ids is None else self._counts.keys() & program_ids
        deltas = {i: (runs, seconds) for i, runs, seconds in self._read_deltas(read_ids)}
        for program_id in deltas.keys() | (run_rates.keys() & read_ids) if self.is_exact else ():
            (runs, seconds), span = deltas.get(program_id, (0, 0)), now - self._read_at[program_id]
            if runs:
                self._add_observation(Observation(program_id, runs, seconds, span, 1.0))
            run_rates[program_id] = compute_rate(runs, span, run_rates.get(program_id, 0.0))
            time_rates[program_id] = compute_rate(seconds, span, time_rates.get(program_id, 0.0))
            if run_rates[program_id] < 0.1:
                del run_rates[program_id], time_rates[program_id]
        self._read_at.update(dict.fromkeys(read_ids, now))
        if program_ids is None:
            self._full_read_at, self.full_read_seconds = now, time.monotonic() - now

    def read_window(self, span: float, weight: float) -> None:
        """Read all programs after a window of `span` seconds."""
        self.run_rates, self.time_rates = {}, {}
        for program_id, runs, seconds in self._read_deltas(self._counts):
            self._add_observation(Observation(program_id, runs, seconds, span, weight))
            self.run_rates[program_id], self.time_rates[program_id] = runs / span, seconds / span

    def _read_deltas(self, program_ids: Iterable[int]) -> Iterator[tuple[int, int, float]]:
        """Yield the id, runs and net seconds of each program that has run since its last read."""
        for program_id, after in loaded.read_run_counts(program_ids).items():
            if after != (before := self._counts[program_id]):
                self._counts[program_id] = after
                # The kernel counts misses even while the statistics are disabled.
                if before and after[2] != before[2]:
                    self.misses[program_id] += after[2] - before[2]
                if before and (runs := after[1] - before[1]):
                    gross_ns, overhead_ns = after[0] - before[0], self._calibrator.overhead.value
                    yield program_id, runs, subtract_overhead(gross_ns, runs, overhead_ns) / 1e9

    def _add_observation(self, observation: Observation) -> None:
        self.observations.append(observation)
        self.overhead_seconds += observation.runs * self._calibrator.run_cost
