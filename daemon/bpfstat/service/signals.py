"""Delivers signals through a descriptor, so that no handler interrupts a probe attachment."""

import os
import select
import signal
from contextlib import suppress

from bpfskel.closing import Closing


class Signals(Closing):
    def __init__(self, *numbers: signal.Signals) -> None:
        self.fd, self._write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wakeup_fd = signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)
        self._old_handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}

    def close(self) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._old_wakeup_fd)
        os.close(self.fd)
        os.close(self._write_fd)

    def take_received(self) -> set[int]:
        """Return the signals that have arrived since the last call."""
        with suppress(BlockingIOError):
            return set(os.read(self.fd, 4096))
        return set()

    def wait(self) -> None:
        select.select([self.fd], [], [])
