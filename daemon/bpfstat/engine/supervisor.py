"""Confines the failure of a collector or an optional stage to itself, and restarts it."""

import errno
import logging
import math
import traceback
from collections.abc import Callable
from contextlib import suppress

from bpfskel.closing import Closing

from ..collectors.base import UnavailableError
from ..errors import RESOURCE_ERRNOS
from ..model.reasons import Reason
from .clock import Clock

log = logging.getLogger(__name__)

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 120.0


class Supervisor[Component](Closing):
    """Owns one component. If that raises, it is closed, and created again after a delay."""

    def __init__(self, name: str, create: Callable[[], Component], clock: Clock) -> None:
        self.name, self._create, self._clock = name, create, clock
        self.component: Component | None = None
        self.failure_reason = ""  # why the component is not running, if it has failed
        self.internal_error_count = 0
        self._logged_failures: set[object] = set()
        self.retry_now()

    def close(self) -> None:
        self._stop_component("")

    def retry_now(self) -> None:
        self._retry_at, self._retry_seconds = -math.inf, _MIN_RETRY_SECONDS

    def start_if_due(self) -> None:
        if self.component is None and self._clock.get_time() >= self._retry_at:
            try:
                self.component, self.failure_reason = self._create(), ""
            except Exception as error:
                self._handle_failure(error)

    def run[T](self, function: Callable[[Component], T]) -> T | None:
        self.start_if_due()
        return self.call(function)

    def call[T](self, function: Callable[[Component], T]) -> T | None:
        """Return `function(component)`, or None if it raises or the component is stopped."""
        try:
            return None if self.component is None else function(self.component)
        except Exception as error:
            self._handle_failure(error)
            return None

    def _handle_failure(self, error: Exception) -> None:
        now = self._clock.get_time()
        if now > self._retry_at + _MAX_RETRY_SECONDS:  # The component has worked for a while.
            self._retry_seconds = _MIN_RETRY_SECONDS
        self._retry_at = now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

        is_bug = not isinstance(error, OSError | UnavailableError)
        self.internal_error_count += is_bug
        # A message can contain ids, so a failure is identified by its type and source line.
        frame, line_number = list(traceback.walk_tb(error.__traceback__))[-1]
        failure = type(error), getattr(error, "errno", None), frame.f_code, line_number
        level = logging.ERROR if is_bug else logging.WARNING
        # The snapshot explains an UnavailableError.
        if failure in self._logged_failures or isinstance(error, UnavailableError):
            level = logging.DEBUG
        self._logged_failures.add(failure)
        message = "the component %r failed, and will be restarted: %s"
        log.log(level, message, str(self.name), str(error), exc_info=is_bug)
        self._stop_component(_get_failure_reason(error))

    def _stop_component(self, reason: str) -> None:
        component, self.component, self.failure_reason = self.component, None, reason
        if component is not None:
            with suppress(Exception):  # It may be broken, and its failure is logged already.
                self._close_component(component)

    def _close_component(self, component: Component) -> None:
        """Release the resources of `component`, if it has any."""


def _get_failure_reason(error: Exception) -> str:
    if isinstance(error, UnavailableError):
        return str(error)
    if not isinstance(error, OSError):
        return "failed"
    return Reason.NO_RESOURCES if error.errno in {*RESOURCE_ERRNOS, errno.EAGAIN} else "refused"
