"""Runs a measurement for each profile that the exporter requests."""

import math
import time
from collections.abc import Iterator

from ..config.settings import MeasurementConfig
from ..engine.engine import Engine
from ..exporter.profiles import MAX_REQUESTS, MAX_SECONDS
from ..exporter.protocol import ProfileDone
from ..model.profile import Profile

# Requests no rows and no method, so it only reads the samples of the daemon's measurement.
_MEASUREMENT = MeasurementConfig(all_programs=False, labels=False, profile_stacks=10_000)


class RunningProfiles:
    """The active profiles, keyed by the exporter's `request_id`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: dict[int, tuple[int, float]] = {}  # (handle, deadline)
        self._refused_ids: list[int] = []

    @property
    def due_at(self) -> float:
        return min((deadline for _, deadline in self._running.values()), default=math.inf)

    def start(self, request_id: int, seconds: int, is_enabled: bool) -> None:
        """The exporter checks these limits too, but it is not trusted."""
        if is_enabled and len(self._running) < MAX_REQUESTS and request_id not in self._running:
            handle = self._engine.add(_MEASUREMENT)
            self._running[request_id] = handle, time.monotonic() + min(seconds, MAX_SECONDS)
        else:
            self._refused_ids.append(request_id)

    def cancel(self, request_id: int) -> None:
        if request_id in self._running:
            self._engine.remove(self._running.pop(request_id)[0])

    def cancel_all(self) -> None:
        for request_id in list(self._running):
            self.cancel(request_id)

    def pop_finished(self) -> Iterator[ProfileDone]:
        """Call this after `start`, and at `due_at`."""
        while self._refused_ids:
            yield ProfileDone(self._refused_ids.pop(), Profile(time.time(), 0.0, (), gap="refused"))
        for request_id, (handle, deadline) in list(self._running.items()):
            if time.monotonic() >= deadline:
                self._engine.enable(handle, False)
                if profile := self._engine.take_snapshot(handle).profile:
                    yield ProfileDone(request_id, profile)
                self.cancel(request_id)
