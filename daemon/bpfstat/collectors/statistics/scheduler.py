"""Decides when the statistics are enabled: always at a share of 1, and in windows below that."""

import math
import random
import time
from collections.abc import Callable, Iterator

from .calibrator import StatisticsCalibrator
from .switch import StatisticsSwitch
from .tracker import RunTracker

# A stratum is a period with one window at a random offset. The window is scaled to the stratum.
_MIN_STRATUM_SECONDS, _MAX_STRATUM_SECONDS = 0.5, 30.0
_MIN_WINDOW_SECONDS = 0.002  # the time of each edge is uncertain by a tenth of this
_BLOCKING_WINDOW_SECONDS = 0.02
_READ_SHARE = 0.004  # of the daemon's time, for reading all programs around windows


class WindowScheduler:
    def __init__(
        self, calibrator: StatisticsCalibrator, tracker: RunTracker, get_cost: Callable[[], float]
    ) -> None:
        """`get_cost` returns the share of a CPU that continuous timing takes, which is never 0."""
        self._calibrator, self._tracker, self._get_cost = calibrator, tracker, get_cost
        self.switch = StatisticsSwitch(calibrator)
        self.windows: Iterator[float] | None = None
        self.may_enable, self.wake_at, self.ended_window_count = True, math.inf, 0
        self._share = self.coverage = self.counted_until = 0.0

    def set_share(self, share: float) -> None:
        """In windowed mode, `share` takes effect when the stratum ends."""
        previous, self._share, tracker = self._share, share * self.may_enable, self._tracker
        if self.windows:
            if self.switch.descriptor and self._share < previous / 2:
                self.wake()  # a surge in the run rate closes the window early
        elif self._share < 1:
            if tracker.is_exact:
                tracker.read_programs()
                tracker.exact_since, self.coverage = math.inf, self._share
                self.switch.disable()
            if self._share > 0:
                self.windows = self._run_windows()
                self.wake()
        elif not tracker.is_exact:
            self.switch.enable()
            tracker.read_programs()
            tracker.exact_since, self.coverage = time.clock_gettime(time.CLOCK_BOOTTIME), 1.0
            self._calibrator.calibrate_if_due()

    def wake(self) -> None:
        """Open or close a window."""
        assert self.windows
        self.wake_at = next(self.windows, math.inf)
        if self.wake_at == math.inf:
            self.windows = None
            self.set_share(self._share)
        elif self.switch.descriptor and self.wake_at < time.monotonic() + _BLOCKING_WINDOW_SECONDS:
            # Other work could extend a short window to many times its planned cost.
            time.sleep(max(self.wake_at - time.monotonic(), 0))
            self.wake()

    def _run_windows(self) -> Iterator[float]:
        """Yield the monotonic times at which to resume."""
        start = self.counted_until = time.monotonic()
        while 0 < self._share < 1:
            length, width = self._plan_stratum()
            end = time.monotonic() + length
            yield end - random.uniform(width, length)
            if self._calibrator.is_due():
                self.switch.enable()
                self._calibrator.calibrate_if_due()
                self.switch.disable()
            # Reading before the window too excludes what other tools' windows have counted.
            first_read_at = time.monotonic()
            self._tracker.read_programs()
            was_enabled = self._calibrator.empty.is_timed()
            opened_at = self.switch.enable()
            yield opened_at + width
            span = self.switch.disable() - opened_at
            if was_enabled and self._calibrator.empty.is_timed():
                span = time.monotonic() - first_read_at
            self._tracker.read_window(span, (end - start) / span)
            self.coverage, self.counted_until = min(span / (end - start), 1.0), end
            self.ended_window_count += 1
            yield end
            start = end

    def _plan_stratum(self) -> tuple[float, float]:
        """Return the seconds of a stratum and its window. Switching and timing fit the share."""
        switching = self.switch.toggle_seconds / self._get_cost()  # as a window of equal cost
        min_width = max(_MIN_WINDOW_SECONDS, 2 * time.clock_getres(time.CLOCK_MONOTONIC))
        length = max(
            _MIN_STRATUM_SECONDS,
            2 * self._tracker.full_read_seconds / _READ_SHARE,
            (switching + max(switching, min_width)) / self._share,
        )
        length = min(length, _MAX_STRATUM_SECONDS) * random.uniform(1, 1.2)
        return length, max(self._share * length - switching, min_width / 2)
