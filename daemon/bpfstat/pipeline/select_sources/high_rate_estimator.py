"""Estimates the runs of a program that runs too often to be timed all the time.

Timing slows such a program, so a window can see fewer runs than the time around it has. Its sampled
CPU time, divided by the time of one run, is independent of that slowdown.
"""

import statistics
from collections import deque
from enum import StrEnum, auto

from ...collectors.statistics.collector import Observation

_HISTORY_WINDOWS = 8  # windows
# Windows are scaled up if timing took no more than this share of the busiest CPU.
_HARMLESS_SLOWDOWN, _TOLERABLE_SLOWDOWN = 0.02, 0.08
# The error of a run's time is a part of our overhead, so a run must take a few times as long.
_MIN_OVERHEAD_MULTIPLE = 4
_MIN_SAMPLED_SHARE = 0.75


class RunEstimate(StrEnum):
    """The source of a high-rate program's run count. The last two say why it is absent."""

    WINDOWS = auto()
    SAMPLES = auto()
    BELOW_RESOLUTION = auto()
    NOT_SAMPLED = auto()


class HighRateEstimator:
    def __init__(self) -> None:
        self._run_seconds = deque[float](maxlen=_HISTORY_WINDOWS)
        self._slowdowns = deque[float](maxlen=_HISTORY_WINDOWS)
        self._window_seconds = self._sampled_seconds = 0.0  # recent run time
        self._idle_window_count = 0
        self.time_rate = 0.0  # seconds of run time a second, when it was last seen

    @property
    def has_expired(self) -> bool:
        """A program that shares its CPU misses some windows, so one quiet window proves little."""
        return self._idle_window_count >= _HISTORY_WINDOWS

    @property
    def seconds_per_run(self) -> float:
        # A run that was preempted makes its window's mean too long.
        return statistics.median_low(self._run_seconds)

    def add_observation(self, observation: Observation, slowdown: float) -> None:
        self._run_seconds.append(observation.seconds / observation.runs)
        self._slowdowns.append(slowdown)
        self.time_rate = observation.seconds / observation.span
        self._idle_window_count = 0

    def end_window(self) -> None:
        self._idle_window_count += 1
        self._window_seconds *= 1 - 1 / _HISTORY_WINDOWS
        self._sampled_seconds *= 1 - 1 / _HISTORY_WINDOWS

    def add_run_time(self, window_seconds: float, sampled_seconds: float) -> None:
        """Take the seconds of run time that each method has seen in the last interval."""
        self._window_seconds += window_seconds
        self._sampled_seconds += sampled_seconds

    def select_estimate(self, overhead_ns: float, is_sampled: bool, irqs_off: bool) -> RunEstimate:
        """`irqs_off` means that the program may run with interrupts disabled, unseen by samples."""
        slowdown = max(self._slowdowns)
        is_mostly_sampled = self._sampled_seconds > _MIN_SAMPLED_SHARE * self._window_seconds
        is_visible = is_sampled and (not irqs_off or is_mostly_sampled)
        is_resolved = self.seconds_per_run * 1e9 > _MIN_OVERHEAD_MULTIPLE * max(overhead_ns, 1)
        if slowdown > _HARMLESS_SLOWDOWN and is_visible and is_resolved:
            return RunEstimate.SAMPLES
        if slowdown <= _TOLERABLE_SLOWDOWN:
            return RunEstimate.WINDOWS
        return RunEstimate.BELOW_RESOLUTION if is_visible else RunEstimate.NOT_SAMPLED
