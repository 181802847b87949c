"""Measures the overhead of the kernel's statistics on the empty program."""

import math
import time

from ...model.snapshot import Estimate
from ..arithmetic import summarize_values
from ..calibration import BATCHES, RECALIBRATION_SECONDS, EmptyProgram, Overhead


class StatisticsCalibrator:
    def __init__(self, empty: EmptyProgram) -> None:
        self.empty, self.history, self._calibrated_at = empty, Overhead(), -math.inf
        self.overhead = self.rare_overhead = Estimate(0.0, 0.0)
        self.run_cost = 0.0  # the seconds that timing adds to a run
        self._untimed_ns: float | None = None

    def is_due(self) -> bool:
        return time.monotonic() > self._calibrated_at + RECALIBRATION_SECONDS

    def measure_baseline_if_due(self) -> None:
        if self.is_due() and not self.empty.is_timed():
            self._untimed_ns = self.empty.measure_run_ns()

    def calibrate_if_due(self) -> None:
        """The statistics must be enabled."""
        if not self.is_due():
            return
        program, wall_ns = self.empty.program, []

        def measure_reported_ns(run_count: int) -> float:
            before = program.get_run_counts()
            wall_ns.append(program.run(run_count))
            after = program.get_run_counts()
            return (after[0] - before[0]) / max(after[1] - before[1], 1)

        self.history.cold.append(measure_reported_ns(1))
        batch_size = self.empty.get_batch_size()
        self.history.warm.extend(measure_reported_ns(batch_size) for _ in range(BATCHES))
        self.overhead, self.rare_overhead = map(self.history.get_estimate, (False, True))
        # The reported time includes one of the kernel's two clock reads. There is no baseline if
        # another process has always had the statistics enabled.
        added_ns = 2 * self.overhead.value
        if self._untimed_ns is not None:
            added_ns = summarize_values(wall_ns).value - self._untimed_ns
        self.run_cost = max(added_ns, self.overhead.value, 1) / 1e9
        self._calibrated_at = time.monotonic()
