"""Caches the collector's latest snapshot for the server threads, and tracks its health."""

import threading
import time
from collections.abc import Callable

from ..ipc.wire import SNAPSHOTS
from ..model.snapshot import Snapshot
from .protocol import DaemonState, Publish, Scrape, ToCollector

_SCRAPE_TIMEOUT_SECONDS = 3.0
_HEARTBEAT_TIMEOUT_SECONDS = 30.0


class SnapshotCache:
    def __init__(self, send: Callable[[ToCollector], None]) -> None:
        self._send, self._published = send, threading.Condition()
        self.has_snapshot = self.is_ready = self._is_requested = False
        self._snapshot, self.state = SNAPSHOTS.encode(Snapshot()), DaemonState()
        self._expires_at, self._heartbeat_at = 0.0, time.monotonic()

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._heartbeat_at < _HEARTBEAT_TIMEOUT_SECONDS

    def get_snapshot(self) -> Snapshot:
        """Return a current snapshot, or the cached one if the collector's reply times out."""
        with self._published:
            if time.monotonic() >= self._expires_at:
                if not self._is_requested:
                    self._is_requested = True
                    self._send(Scrape())
                self._published.wait(_SCRAPE_TIMEOUT_SECONDS)
            encoded = self._snapshot
        return SNAPSHOTS.decode(encoded)

    def record_heartbeat(self, is_ready: bool) -> None:
        self._heartbeat_at, self.is_ready = time.monotonic(), is_ready

    def publish(self, message: Publish) -> None:
        with self._published:
            self._snapshot, self.state = message.snapshot, message.state
            self._expires_at = time.monotonic() + message.ttl_seconds
            self.has_snapshot, self._is_requested = True, False
            self._published.notify_all()
