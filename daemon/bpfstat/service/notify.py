"""Reports the daemon's state to systemd, by the protocol of sd_notify(3)."""

import logging
import math
import os
import socket
import time

log = logging.getLogger(__name__)

_PINGS_PER_TIMEOUT = 4
_RETRY_SECONDS, _STOP_TIMEOUT_SECONDS = 0.25, 1.0
_START_TIMEOUT_USEC = 90_000_000  # for attaching the next batch of probes


class Notifier:
    """A client of sd_notify(3). It sends nothing unless NOTIFY_SOCKET is set.

    Only `notify_stopping` blocks. Unsent messages are queued, so call `run_pending` at `due_at`.
    """

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        timeout, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
        has_watchdog = timeout.isdecimal() and os.environ.get("WATCHDOG_PID", pid) == pid
        self._period = int(timeout) / 1e6 / _PINGS_PER_TIMEOUT if has_watchdog else 0
        self._ping_at, self._retry_at = 0.0 if self._period else math.inf, math.inf
        self._unsent: dict[str, str] = {}  # by first line, oldest first

    @property
    def due_at(self) -> float:
        return min(self._ping_at, self._retry_at)

    def notify_starting(self) -> None:
        self._send(f"EXTEND_TIMEOUT_USEC={_START_TIMEOUT_USEC}", "STATUS=Attaching probes")

    def notify_ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={status}")

    def notify_reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def notify_stopping(self) -> None:
        """Block while systemd's queue is full, because the main loop can no longer retry."""
        self._send("STOPPING=1", "STATUS=Detaching")
        self._flush_queue(_STOP_TIMEOUT_SECONDS)

    def run_pending(self) -> None:
        if (now := time.monotonic()) >= self._ping_at:
            self._ping_at = now + self._period
            self._send("WATCHDOG=1")
        elif now >= self._retry_at:
            self._flush_queue()

    def _send(self, *lines: str) -> None:
        """A message supersedes a queued one with the same first line, which bounds the queue."""
        if self._address:
            self._unsent.pop(lines[0], None)
            self._unsent[lines[0]] = "\n".join(lines)
            self._flush_queue()

    def _flush_queue(self, timeout: float = 0.0) -> None:
        try:
            for key, message in list(self._unsent.items()):
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
                    client.settimeout(timeout)
                    client.connect(self._address)  # Only then does poll() see a full queue.
                    client.send(message.encode())
                del self._unsent[key]
        except OSError as error:
            if self._retry_at == math.inf:
                log.warning("cannot notify systemd (%s); retrying", error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        else:
            self._retry_at = math.inf
