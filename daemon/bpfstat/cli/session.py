"""The life cycle of `stat`, `latency` and `profile`, which start, wait and exit as perf does.

with Session(args, *build_request(args)) as session:
    session.set_enabled(True)
    session.launch_command(argv)
    ...  # print session.measure_until_timeout(timeout_ms)
    session.finish_command(terminate=True)
return session.get_exit_status()
"""

import logging
import math
import re
import resource
import shutil
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from bpfskel.closing import Closing

from .. import cpus
from ..config.filters import parse_filter
from ..config.selectors import SelectorKind
from ..config.settings import UNLIMITED, MeasurementConfig, Settings, read_request
from ..config.suggestions import format_suggestion
from ..errors import UserError
from ..model.counters import Counters
from ..model.interval import get_increase
from ..model.reasons import Reason
from ..model.snapshot import ProgramStatus, Snapshot
from ..render.program_notes import describe_gaps, format_name_and_id
from ..service.signals import Signals
from ..text import escape_text
from .engines import open_engine
from .inventory import build_inventory
lazy from .workload import Workload

NO_SUCH_PROGRAM, BAD_FLAGS = 255, 234  # as in perf
FILTER = "filter"  # the name of --filter's counters

_RAISED_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RETRY_SECONDS = 0.05
_PROBE_TIMEOUT_SECONDS = 2.5  # After this, the measurement starts without pending probes.
# Ctrl-C at a terminal reaches the command too, which may need time to clean up.
_GRACE_SECONDS = 1.0

log = logging.getLogger(__name__)


def build_request(args: Namespace, **overrides: Any) -> tuple[Settings, MeasurementConfig]:
    """Read the declared settings, --filter, -C and the command."""
    check_command(get_command(args))
    defaults: dict[str, Any] = {
        "all_programs": False,
        "catch_new_programs": bool(get_command(args)),
        "probe_hot_programs": True,
        "filters": {} if args.filter is None else {FILTER: parse_filter(args.filter)},
        "cpus": parse_cpu_flag(args),
        "labels": False,
        "max_programs": sys.maxsize,
        "retention": math.inf,
    }
    if not args.budget:
        defaults["budget"] = UNLIMITED
    return read_request(args, **defaults | overrides)


def get_command(args: Namespace) -> list[str]:
    argv: list[str] = args.command
    return argv[1:] if argv[:1] == ["--"] else argv


def check_command(argv: Sequence[str]) -> None:
    """Call this before anything is loaded, and before an earlier result is overwritten."""
    if argv and not shutil.which(argv[0]):
        raise UserError(
            f"cannot run {argv[0]!r}: no such command, or not executable; check its name, and "
            "put commas between selectors",
            NO_SUCH_PROGRAM,
        )


def parse_cpu_flag(args: Namespace) -> frozenset[int] | None:
    if args.cpu is None:
        return None
    is_valid = re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", args.cpu, re.ASCII)
    ranges = [cpus.parse_list(text) for text in args.cpu.split(",")] if is_valid else []
    if not ranges or not all(ranges):
        raise UserError(f"-C {args.cpu!r} is not a CPU list; write it as in 0,2-3", BAD_FLAGS)
    cpu_ids = frozenset[int]().union(*ranges)
    if offline := cpu_ids - cpus.get_online_cpus():
        raise UserError(f"CPU {min(offline)} is not online; remove it from -C", BAD_FLAGS)
    return cpu_ids


class Session(Closing):
    """A measurement whose probes are attached, and which counts once it is enabled."""

    def __init__(self, args: Namespace, settings: Settings, measurement: MeasurementConfig) -> None:
        self._limits = {limit: resource.getrlimit(limit) for limit in _RAISED_LIMITS}
        self._ignored_signals = [n for n in _STOP_SIGNALS if signal.getsignal(n) is signal.SIG_IGN]
        self._measurement, self._is_enabled = measurement, False
        self._last_snapshot = Snapshot()  # as of the last `take_deltas`
        self.workload: Workload | None = None
        self.signal: int | None = None  # the first SIGINT or SIGTERM received
        with ExitStack() as stack:
            self._signals = stack.enter_context(Signals(*_STOP_SIGNALS))
            self._engine = open_engine(args, settings)
            stack.callback(self._engine.close)
            self._handle = self._engine.add(measurement, enabled=False)
            self._engine.find_labels()
            self._refresh_snapshot()
            self._check_selectors()
            self._check_filter()
            self._wait_for_probes()
            if measurement.filters:  # which only probes can apply
                self.require_runs()
            stack.callback(self._close_workload)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._read_signals()
        self._stack.close()

    @property
    def is_finished(self) -> bool:
        """Return whether a signal was received or the command has exited."""
        return bool(self.signal or (self.workload and self.workload.poll() is not None))

    def set_enabled(self, enabled: bool) -> None:
        if enabled != self._is_enabled:
            self._engine.enable(self._handle, enabled)
            self._is_enabled = enabled

    def update_config(self, **fields: Any) -> None:
        self._measurement = replace(self._measurement, **fields)
        self._engine.change(self._handle, self._measurement)
        self._refresh_snapshot()

    def take_deltas(self) -> dict[int, Counters]:
        """Return the counter increases since the last call, for programs loaded in that period."""
        if self._is_enabled:
            self._engine.collect()
        earlier, later = self._last_snapshot, self._refresh_snapshot()
        self._last_snapshot, earlier_rows = later, {row.identity: row for row in earlier.rows}
        seconds = later.enabled_seconds - earlier.enabled_seconds
        lag = later.window_lag - earlier.window_lag
        return {
            row.identity.id or 0: get_increase(before, row, seconds, lag)
            for row in later.rows
            if not (before := earlier_rows.get(row.identity)) or before.loaded
        }

    def measure_until_timeout(self, timeout_ms: int | None) -> dict[int, Counters]:
        """Stop counting at the timeout or when `is_finished`, and return `take_deltas()`."""
        self.wait(time.monotonic() + timeout_ms / 1000 if timeout_ms else math.inf)
        self.set_enabled(False)
        return self.take_deltas()

    def require_matches(self) -> None:
        """Raise UserError if a selector has matched no program, or all matches are excluded."""
        for selector in () if self.signal else self.snapshot.unmatched:
            inventory = build_inventory(self._engine, labels=False)
            names = {escape_text(entry["name"]) for entry in inventory}
            remedy = format_suggestion(selector, names, "`bpfstat list` shows them")
            raise UserError(f"no loaded program matches {selector!r}; {remedy}", NO_SUCH_PROGRAM)
        if self._measurement.rules and not (self.statuses or self.signal):
            raise UserError(
                "--exclude removes every program that -b selects; exclude fewer", NO_SUCH_PROGRAM
            )

    def require_runs(self) -> None:
        """Raise UserError if no selected program has a source of run counts."""
        statuses = self.statuses.values()
        if statuses and not self.signal and not any(s.sources.runs for s in statuses):
            raise UserError(
                f"{describe_gaps(statuses, has_fallback=False)}; this needs a probe, but "
                "`bpfstat stat` without --filter does not"
            )

    def launch_command(
        self, argv: Sequence[str], before_exec: Callable[[], None] = lambda: None
    ) -> None:
        """Start the user's command, if there is one."""
        self._close_workload()
        self.workload = None
        if argv and not self.signal:
            self.workload = Workload(argv, self._limits, self._ignored_signals, before_exec)

    def wait(self, deadline: float = math.inf, wake_on: Collection[int] = ()) -> list[int]:
        """Run the engine until the deadline, `is_finished` or input. Return the readable fds."""
        while not self.is_finished:
            ready = [fd for fd in self._run_engine(deadline, wake_on) if fd in wake_on]
            if ready or time.monotonic() >= deadline:
                return ready
        return []

    def finish_command(self, terminate: bool) -> None:
        """Wait for the command to exit. One signal terminates it; a second aborts the wait."""
        if not (workload := self.workload):
            return
        if not terminate:
            self.wait()
        if self.signal == signal.SIGINT:
            self._wait_for_exit(workload, time.monotonic() + _GRACE_SECONDS)
        workload.terminate()
        self._wait_for_exit(workload, math.inf)

    def get_exit_status(self) -> int:
        """Return the command's exit status, or re-raise a signal so that a shell's loop stops."""
        if self.signal:
            sys.stdout.flush()
            signal.signal(self.signal, signal.SIG_DFL)
            signal.raise_signal(self.signal)
            return 128 + self.signal  # PID 1 ignores signals that have no handler
        status = self.workload and self.workload.poll()
        if not self.workload or not status or (self.workload.terminated and status < 0):
            return 0
        return status if status > 0 else 128 - status

    def _run_engine(self, deadline: float, wake_on: Collection[int] = ()) -> list[int]:
        own_fds = [self._signals.fd, *([self.workload.fd] if self.workload else [])]
        ready = self._engine.wait(deadline, (*own_fds, *wake_on))
        self._read_signals()
        return ready

    def _read_signals(self) -> None:
        received = self._signals.take_received()
        self.signal = self.signal or min(received, default=None)

    def _wait_for_exit(self, workload: Workload, deadline: float) -> None:
        while workload.poll() is None and time.monotonic() < deadline:
            if self._signals.fd in self._run_engine(deadline):
                return

    def _close_workload(self) -> None:
        if self.workload:
            self.workload.close()

    def _refresh_snapshot(self) -> Snapshot:
        self.snapshot = self._engine.take_snapshot(self._handle)
        members = (member for row in self.snapshot.rows for member in row.members)
        self.statuses: dict[int, ProgramStatus] = {s.program.id: s for s in members}
        return self.snapshot

    def _check_selectors(self) -> None:
        """The user's command may load a program later, but not one with a given id."""
        selectors = (s for rule in self._measurement.rules for s in rule.selectors)
        deferrable = {s.text for s in selectors if s.kind is not SelectorKind.ID}
        unmatched = self.snapshot.unmatched
        if not (
            self._measurement.catch_new_programs and unmatched and deferrable >= set(unmatched)
        ):
            self.require_matches()
        for selector in unmatched:
            log.info("no program matches %r yet; waiting for the command to load one", selector)

    def _check_filter(self) -> None:
        for path in self.snapshot.missing_cgroups:
            if not self._measurement.catch_new_programs:
                raise UserError(f"no such cgroup: {path}; /proc/PID/cgroup shows a process's path")
            log.info("there is no cgroup %s yet; waiting for the command to create it", path)
        for task_filter in self._measurement.filters.values():
            for program, *_ in self.statuses.values():
                if not task_filter.applies_to(program.type):
                    raise UserError(
                        f"{format_name_and_id(program)} is of type {program.type}, which runs on "
                        f"behalf of no task, so {task_filter.task_terms[0].value} would be that of "
                        "an unrelated task; filter it by cpu alone, or --exclude it",
                        BAD_FLAGS,
                    )

    def _wait_for_probes(self) -> None:
        initial_ids, last_pending, deadline = set(self.statuses), None, math.inf
        while not self.signal and time.monotonic() < deadline:
            loaded_ids = (i for i in initial_ids if self.statuses[i].loaded)
            pending = {i for i in loaded_ids if self.statuses[i].unprobed is Reason.PENDING}
            if not pending:
                break
            if pending != last_pending:
                last_pending, deadline = pending, time.monotonic() + _PROBE_TIMEOUT_SECONDS
            else:
                self._run_engine(time.monotonic() + _RETRY_SECONDS)
            self._engine.collect()
            self._read_signals()
            self._refresh_snapshot()
        # The unprobed programs are known now, so this collection starts the fallback methods.
        self._engine.collect()
        self._refresh_snapshot()
