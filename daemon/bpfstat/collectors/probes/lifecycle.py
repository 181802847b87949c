"""Decides when a selected program gets its probe, and when the probe is removed again.

It makes no system calls. Times are arguments, by the clock of `Program.loaded_at`.
"""

import errno
import math
from typing import NamedTuple

from ...discover.selection import ProbePolicy
from ...errors import RESOURCE_ERRNOS
from ...model.program import Program
from ...model.reasons import Reason

# A loader may replace a new program's main function, which a probe would prevent.
SETTLING_SECONDS = 2.0
# Another bpfstat that is detaching makes a program look ownerless for a moment.
_OWNERLESS_SECONDS = 1.5
_HOT_SECONDS = 0.5  # a shorter burst costs less than patching the kernel twice
_RETRY_SECONDS, _MAX_RETRY_SECONDS = 30.0, 600.0
_RESOURCE_RETRY_SECONDS = 5.0
_LIBXDP_DISPATCHER, _LIBXDP_SECONDS = "xdp_dispatcher", 30.0
_RETRY_BY_ERRNO = {
    errno.EBUSY: (Reason.REPLACED, _RETRY_SECONDS),
    errno.E2BIG: (Reason.TRAMPOLINE_FULL, _RETRY_SECONDS),
    errno.ENOENT: (Reason.OWNER_GONE, _RETRY_SECONDS),
    errno.EAGAIN: (Reason.PENDING, 0.0),  # a signal interrupted the verifier
    **dict.fromkeys(RESOURCE_ERRNOS, (Reason.NO_RESOURCES, _RESOURCE_RETRY_SECONDS)),
}


class ProbeConditions(NamedTuple):
    owned: bool  # something other than a probe holds the program
    load: float | None  # the trampoline's cost as a share of the budget; None without a run rate


class ProbeLifecycle:
    """The state of one program's probe."""

    def __init__(self, program: Program, policy: ProbePolicy) -> None:
        self.program, self.policy = program, policy
        self.reason: Reason | None = Reason.PENDING  # why the requested probe is missing
        self.due_at = 0.0 if policy.attach_immediately else program.loaded_at + SETTLING_SECONDS
        self._detach_reason_since: dict[Reason, float] = {}
        self._hot_retry_seconds = _RETRY_SECONDS

    def may_attach(self, conditions: ProbeConditions, now: float) -> bool:
        if now < self.due_at:
            return False
        load, was_hot = conditions.load, self.reason is Reason.TOO_HOT
        if not conditions.owned:
            self.reason = Reason.OWNER_GONE
        elif self._awaits_libxdp(now) and not load:
            self.reason = Reason.PENDING
        # Hysteresis: the load must fall to half the limit, to avoid repeated patching.
        elif load is not None and self._is_too_hot(load * (1 + was_hot)):
            self._defer_attach(Reason.TOO_HOT, now + _RETRY_SECONDS)
        else:
            if load is None and was_hot:  # only a new probe can measure the rate, so back off
                self._hot_retry_seconds = min(2 * self._hot_retry_seconds, _MAX_RETRY_SECONDS)
            return True
        return False

    def must_detach(self, conditions: ProbeConditions, now: float) -> bool:
        is_hot = self._is_too_hot(conditions.load)
        for reason, applies, grace_seconds, delay in (
            (Reason.OWNER_GONE, not conditions.owned, _OWNERLESS_SECONDS, _OWNERLESS_SECONDS),
            (Reason.TOO_HOT, is_hot, _HOT_SECONDS, self._hot_retry_seconds),
        ):
            if not applies:
                self._detach_reason_since.pop(reason, None)
            elif now - self._detach_reason_since.setdefault(reason, now) >= grace_seconds:
                self._detach_reason_since.clear()
                self._defer_attach(reason, now + delay)
                return True
        return False

    def record_attach(self) -> None:
        self.reason = None

    def record_failure(self, error: OSError, now: float) -> None:
        reason, delay = _RETRY_BY_ERRNO.get(error.errno or 0, (Reason.ATTACH_FAILED, math.inf))
        self._defer_attach(reason, now + delay)

    def _awaits_libxdp(self, now: float) -> bool:
        """libxdp replaces its dispatcher's main function, after a verification that can be long."""
        is_new = now < self.program.loaded_at + _LIBXDP_SECONDS
        return self.program.name == _LIBXDP_DISPATCHER and is_new and not self.policy.by_identity

    def _is_too_hot(self, load: float | None) -> bool:
        return (load or 0.0) > 1 and not self.policy.ignore_budget

    def _defer_attach(self, reason: Reason, until: float) -> None:
        self.reason, self.due_at = reason, until
