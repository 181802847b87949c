"""Schedules finders over the programs that are due, under a CPU rate limit."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from ..errors import RESOURCE_ERRNOS
from ..model.program import Program
from ..rate_limiter import CpuRateLimiter
from .finders import Finder, Finding, Findings, Programs

log = logging.getLogger(__name__)

SHARE = 0.001  # of a CPU, for each search
# A loader pins and attaches after a delay, so searches repeat at these times after a change.
_DELAY_SECONDS = (0.0, 3.0, 30.0)
# A pass that the rate limit has delayed by this long finishes without the limit.
_MAX_PASS_SECONDS = 600.0
_RETRY_SECONDS = 1.0  # after a resource error
_SHORT_PASS_CPU_SECONDS, _SHORT_PASS_INTERVAL_SECONDS = 0.5, 3.0


def _read_clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # the clock of `Program.loaded_at`


class Search:
    """Runs one finder over the programs that are due, in time slices."""

    def __init__(
        self,
        finder: Finder,
        period_seconds: float,
        types: Collection[str] | None = None,
        exempt_seconds: float = 0.0,
    ) -> None:
        """The finder's first step loads its program, and is not charged for `exempt_seconds`."""
        self._finder, self._period_seconds, self._types = finder, period_seconds, types
        self._changed_at: dict[int, float] = {}
        self._due_at: dict[int, float] = {}
        self._next_due_at = math.inf
        self._pass: Findings | None = None
        self._pass_deadline = math.inf
        self._rate_limiter, self._exempt_seconds = CpuRateLimiter(SHARE), exempt_seconds
        self.results: dict[int, frozenset[Finding]] = {}  # for each program searched so far
        self._has_changed = False

    def reset(self) -> None:
        """Discard the results and any suspended pass, which closes its descriptors."""
        self._pass, self._next_due_at = None, 0.0
        self._due_at = dict.fromkeys(self._due_at, 0.0)
        self.results.clear()

    def track(self, added: Iterable[Program], removed: Iterable[Program]) -> None:
        for program in added:
            if not program.own and (self._types is None or program.type in self._types):
                self._changed_at[program.id] = program.loaded_at
                self._due_at[program.id] = self._next_due_at = 0.0
        for program in removed:
            for table in (self._changed_at, self._due_at, self.results):
                table.pop(program.id, None)

    def search_again(self, program_ids: set[int]) -> None:
        for program_id in program_ids & self._due_at.keys():
            self._changed_at[program_id] = _read_clock()
            self._due_at[program_id] = self._next_due_at = 0.0

    def run_pending(self, programs: Programs, max_seconds: float) -> bool:
        """Return whether the results have changed."""
        if not self._can_run():
            return False
        if self._pass is None and self._next_due_at <= _read_clock():
            self._pass = self._run_pass(programs)
            self._pass_deadline = _read_clock() + _MAX_PASS_SECONDS
        deadline, self._has_changed = time.monotonic() + max_seconds, False
        if self._pass and self._exempt_seconds:
            self._run_first_step(self._pass)
        with self._rate_limiter.measure():
            if not any(time.monotonic() > deadline for _ in self._pass or ()):
                self._pass = None
        return self._has_changed

    def _can_run(self) -> bool:
        is_overdue = self._pass is not None and _read_clock() > self._pass_deadline
        return is_overdue or self._rate_limiter.is_available()

    def _run_first_step(self, steps: Findings) -> None:
        started_at, free_seconds = time.thread_time(), 0.0
        for _ in islice(steps, 1):  # A finder that has nothing to examine loads nothing.
            free_seconds, self._exempt_seconds = self._exempt_seconds, 0.0
        self._rate_limiter.charge(max(time.thread_time() - started_at - free_seconds, 0.0))

    def _run_pass(self, programs: Programs) -> Findings:
        now = _read_clock()
        # Programs that are nearly due are included, or each would soon need a pass of its own.
        horizon = now + self._period_seconds / 2
        due_ids = (i for i, due_at in self._due_at.items() if due_at <= horizon)
        requested = {i: programs[i] for i in due_ids if i in programs}
        results, is_complete = defaultdict(set), True
        try:
            for finding in self._finder(requested, dict(programs)) if requested else ():
                if finding:
                    results[finding.program_id].add(finding)
                yield None
        except OSError as error:
            log.debug("a search for labels failed: %s", str(error))
            if error.errno in RESOURCE_ERRNOS or isinstance(error, InterruptedError):
                self._next_due_at = _read_clock() + _RETRY_SECONDS
                return
            is_complete = False
        for program_id in requested.keys() & self._due_at.keys():
            if is_complete or program_id in results:
                findings = frozenset(results.get(program_id, ()))
                self._has_changed |= findings != self.results.get(program_id)
                self.results[program_id] = findings
            due_at, age = now + self._period_seconds, now - self._changed_at[program_id]
            if age < _DELAY_SECONDS[-1]:
                due_at = min(due_at, now - age + min(d for d in _DELAY_SECONDS if d > age))
            self._due_at[program_id] = due_at
        self._next_due_at = min(self._due_at.values(), default=math.inf)


class LikeliestFirstSearch(Search):
    """For a reentrant finder that scans the most likely candidates first.

    A program that cannot be found costs a full pass, and a few of them exhaust the rate limit. New
    programs then get a short pass, which has its own rate limiter.
    """

    def __init__(self, finder: Finder, period_seconds: float) -> None:
        super().__init__(finder, period_seconds)
        self._short_limiter, self._short_pass_at = CpuRateLimiter(SHARE), 0.0
        self._attempted_ids: set[int] = set()

    def run_pending(self, programs: Programs, max_seconds: float) -> bool:
        if self._can_run():
            return super().run_pending(programs, max_seconds)
        if _read_clock() < self._short_pass_at or not self._short_limiter.is_available():
            return False
        pending_ids = (self._due_at.keys() & programs.keys()) - self.results.keys()
        requested = {i: programs[i] for i in pending_ids - self._attempted_ids}
        self._attempted_ids = pending_ids
        if not requested:
            return False
        results, deadline = defaultdict(set), time.thread_time() + _SHORT_PASS_CPU_SECONDS
        with self._short_limiter.measure(), suppress(OSError):
            for finding in self._finder(requested, programs):
                if finding:
                    results[finding.program_id].add(finding)
                elif time.thread_time() > deadline:
                    break
        self._short_pass_at = _read_clock() + _SHORT_PASS_INTERVAL_SECONDS
        self.results |= {i: frozenset(findings) for i, findings in results.items()}
        return bool(results)
