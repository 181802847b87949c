"""Decides when the engine collects, and sleeps in between."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

from ..rate_limiter import CpuRateLimiter
from .clock import Clock

POLL_SECONDS = 0.34  # between checks of the budget, and of new programs at the latest
# Whatever the interval, a program is released within this time of its owner closing it.
_MAX_INTERVAL_SECONDS = 2.0
# The collections that loads and unloads trigger take this share of a CPU, after a burst.
_DISCOVERY_SHARE, _DISCOVERY_BURST_SECONDS = 0.002, 0.5


class Scheduler:
    def __init__(self, load_events_fd: int, clock: Clock) -> None:
        self._load_events_fd, self._has_load_events, self._clock = load_events_fd, False, clock
        self.collected_at = clock.get_time()
        self._rate_limiter = CpuRateLimiter(
            _DISCOVERY_SHARE,
            _DISCOVERY_BURST_SECONDS,
            clock=clock.get_time,
            cpu_clock=clock.get_cpu_time,
        )

    def get_due_time(self, interval: float) -> float:
        due_at = self.collected_at + min(interval, _MAX_INTERVAL_SECONDS)
        if self._has_load_events:
            return min(due_at, self._rate_limiter.available_at, self.collected_at + POLL_SECONDS)
        return due_at

    def sleep(self, until: float, wake_on: Collection[int]) -> list[int]:
        """Return the readable descriptors in `wake_on`. A load or unload ends the sleep too."""
        fds = wake_on if self._has_load_events else (*wake_on, self._load_events_fd)
        ready = self._clock.wait_for_input(fds, until)
        self._has_load_events |= self._load_events_fd in ready
        return [fd for fd in ready if fd != self._load_events_fd]

    @contextmanager
    def track_collection(self) -> Iterator[None]:
        self.collected_at = self._clock.get_time()
        was_triggered, self._has_load_events = self._has_load_events, False
        with self._rate_limiter.measure() if was_triggered else nullcontext():
            yield
