"""A token bucket that limits the CPU time of an occasional, expensive task."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class CpuRateLimiter:
    """Grants `share` of one CPU, of which at most `burst_seconds` of CPU time accumulate.

    The limiter is available again at most `max_delay_seconds` after the last charge, and any charge
    beyond that is discarded. A task that always costs more than `share * max_delay_seconds`
    therefore exceeds `share`, so that its results have a bounded age.
    """

    def __init__(
        self,
        share: float = 0.001,
        burst_seconds: float = 1.0,
        max_delay_seconds: float = 60.0,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._share, self._refill_seconds = share, burst_seconds / share
        self._max_delay_seconds = max_delay_seconds
        self._clock, self._cpu_clock = clock, cpu_clock
        self.available_at = -math.inf  # when the task may run, by `clock`; it can be in the past

    def is_available(self) -> bool:
        return self.available_at <= self._clock()

    def charge(self, cpu_seconds: float) -> None:
        now = self._clock()
        empty_at = max(self.available_at, now - self._refill_seconds)
        self.available_at = min(empty_at + cpu_seconds / self._share, now + self._max_delay_seconds)

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Charge the time by `cpu_clock` that the block takes, even if it raises."""
        started_at = self._cpu_clock()
        try:
            yield
        finally:
            self.charge(self._cpu_clock() - started_at)
