"""Schedules the delay, intervals and repetitions of `stat`."""

import itertools
import logging
import math
import signal
import sys
import time
from argparse import Namespace

from ...model.counters import Counters, add_counters
from ..session import Session, get_command
from . import options
from .control import Control
from .printer import Printer
from .report import Period

log = logging.getLogger(__name__)


class StatRunner:
    def __init__(
        self, args: Namespace, session: Session, control: Control, printer: Printer
    ) -> None:
        self._args, self._session, self._control, self._printer = args, session, control, printer
        self._interval = (args.interval_print or 0) / 1000
        self._totals: dict[int, Counters] = {}
        self._started_at = self._read_at = math.inf  # until the delay is over

    def run(self) -> None:
        args, session = self._args, self._session
        periods: list[Period] = []
        for repetition in itertools.count(1):
            periods.append(self._measure_repetition())
            if not session.signal:
                self._finish_command()
            is_last = repetition == args.repeat or bool(session.signal)
            if not session.statuses:  # an earlier result must not be overwritten with nothing
                session.require_matches()
            if is_last or not args.repeat:
                if args.summary or not self._interval:
                    is_timed = args.repeat <= 1 and options.should_time_command(args)
                    workload = session.workload if is_timed else None
                    self._printer.print_totals(periods, workload.cpu_seconds if workload else None)
                periods = []
            if is_last:
                break
        session.require_matches()
        if session.signal:
            session.finish_command(terminate=True)

    def _measure_repetition(self) -> Period:
        args, session = self._args, self._session
        self._totals = {}
        self._started_at = math.inf
        if args.delay:
            self._set_enabled(False)
        else:
            session.set_enabled(True)
        launched_at = time.monotonic()
        session.launch_command(get_command(args))
        if args.delay > 0 and self._wait_until(launched_at + args.delay / 1000):
            self._set_enabled(True)
        self._started_at = self._read_at = time.monotonic() if args.delay > 0 else launched_at

        if self._interval:
            self._print_intervals()
        else:
            self._wait_until(self._started_at + args.timeout / 1000 if args.timeout else math.inf)
            self._read_period(is_last=True)
        return Period(self._totals, self._read_at - self._started_at)

    def _print_intervals(self) -> None:
        for interval_number in itertools.count(1):
            # Deadlines are relative to the start, to avoid drift. Missed intervals are merged.
            elapsed_count = (self._read_at - self._started_at) // self._interval
            is_running = self._wait_until(self._started_at + (elapsed_count + 1) * self._interval)
            is_last = not is_running or interval_number == self._args.interval_count
            self._print_interval(is_last)
            if is_last:
                return

    def _print_interval(self, is_last: bool = False) -> None:
        period = self._read_period(is_last)
        self._printer.print_interval(period, self._read_at - self._started_at)

    def _read_period(self, is_last: bool) -> Period:
        now = time.monotonic()
        if is_last:
            self._session.set_enabled(False)
        period, self._read_at = Period(self._session.take_deltas(), now - self._read_at), now
        for program_id, counters in period.counters.items():
            add_counters(self._totals.setdefault(program_id, {}), counters)
        return period

    def _wait_until(self, deadline: float) -> bool:
        """Handle --control commands until `deadline`. Return False if the session ends first."""
        while self._session.wait(deadline, self._control.inputs):
            for command in self._control.read_commands():
                self._handle_command(command)
            if time.monotonic() >= deadline:
                break
        return not self._session.is_finished

    def _handle_command(self, command: str) -> None:
        if command in ("enable", "disable"):
            self._set_enabled(command == "enable")
            if self._interval and self._started_at < math.inf:
                self._print_interval()
        elif command != "ping":
            log.warning("ignoring %.40r; --control takes enable, disable and ping", command)
        self._control.acknowledge()

    def _set_enabled(self, enabled: bool) -> None:
        self._session.set_enabled(enabled)
        print("Events enabled" if enabled else "Events disabled", file=sys.stderr, flush=True)

    def _finish_command(self) -> None:
        self._session.finish_command(terminate=bool(self._args.timeout))
        if (workload := self._session.workload) and (status := workload.poll() or 0) < 0:
            name = get_command(self._args)[0]
            print(f"{name}: {signal.strsignal(-status)}", file=sys.stderr)
