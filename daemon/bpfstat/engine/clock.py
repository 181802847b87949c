"""The engine's only access to time, so that tests can replace it."""

import select
import time
from collections.abc import Iterable


class Clock:
    def get_time(self) -> float:
        return time.monotonic()

    def get_cpu_time(self) -> float:
        return time.thread_time()

    def wait_for_input(self, fds: Iterable[int], until: float) -> list[int]:
        """Sleep until the time `until` at the latest, and return those `fds` that are readable."""
        poller, timeout = select.poll(), max(until - self.get_time(), 0)
        for fd in fds:
            poller.register(fd, select.POLLIN)
        try:
            return [fd for fd, _ in poller.poll(timeout * 1000)]
        except OSError:  # poll() fails if memory is short, or the limit on descriptors is tiny.
            time.sleep(timeout)
            return []
