"""Forwards profile requests from the server thread to the collector, and returns the results."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from ..model.profile import Profile
from .protocol import CancelProfile, ProfileDone, StartProfile, ToCollector

PATH = "/debug/pprof/profile"
DEFAULT_SECONDS, MAX_SECONDS, MAX_REQUESTS = 30, 300, 4


class ProfileRequests:
    def __init__(self, send: Callable[[ToCollector], None]) -> None:
        self._send, self._ids, self.is_enabled = send, itertools.count(), False
        self._futures: dict[int, Future[Profile]] = {}

    def submit(self, seconds: int) -> Future[Profile]:
        """Cancelling the future stops the profile."""
        request_id, future = next(self._ids), Future[Profile]()

        def remove_request(_: Future[Profile]) -> None:
            del self._futures[request_id]
            if future.cancelled():
                self._send(CancelProfile(request_id))

        self._futures[request_id] = future
        future.add_done_callback(remove_request)
        self._send(StartProfile(request_id, seconds))
        return future

    def finish(self, message: ProfileDone) -> None:
        with suppress(KeyError, InvalidStateError):  # The request was cancelled.
            self._futures[message.request_id].set_result(message.profile)
