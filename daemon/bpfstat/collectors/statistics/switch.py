"""Enables and disables the kernel's statistics. Both methods return their monotonic start time."""

import time

from bpfskel import loaded
from bpfskel.native import Descriptor

from .calibrator import StatisticsCalibrator


class StatisticsSwitch:
    def __init__(self, calibrator: StatisticsCalibrator) -> None:
        self._calibrator = calibrator
        self.descriptor: Descriptor | None = None  # open while enabled
        self.toggle_seconds = self.overhead_seconds = 0.0  # of the last on-off cycle, and of all

    def enable(self) -> float:
        self._calibrator.measure_baseline_if_due()
        started_at, cpu_time = time.monotonic(), time.thread_time()
        self.descriptor = loaded.enable_statistics()
        self.toggle_seconds = 2 * (time.thread_time() - cpu_time)
        self.overhead_seconds += self.toggle_seconds
        return started_at

    def disable(self) -> float:
        started_at = time.monotonic()
        if self.descriptor:
            self.descriptor.close()
            self.descriptor = None
        return started_at
