"""Writes the results of `stat` to a file or descriptor, and logs the notes."""

import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from bpfskel.closing import Closing

from ...errors import UserError
from ...model.interval import get_uncounted_reason
from ...render.program_notes import describe_gaps, describe_hooks
from ..session import Session
from .layout import ElapsedTimes, StatLayout
from .report import Period, Reporter, StatLine

log = logging.getLogger(__name__)

CANNOT_WRITE = 255  # as in perf


class Printer(Closing):
    """Opens the output file immediately, but truncates it only when there is a new result."""

    def __init__(
        self, args: Namespace, layout: StatLayout, reporter: Reporter, session: Session
    ) -> None:
        self._layout, self._reporter, self._session = layout, reporter, session
        path = None if args.output == "-" else args.output
        self._output: str | int = path or args.log_fd or sys.stderr.fileno()
        self._must_truncate = bool(path) and not args.append
        self._header = f"# started on {time.ctime()}\n\n" if path and not args.json_output else ""
        self._logged_notes = {""}
        # A script that parses stderr expects no informational messages there.
        self._should_log_hooks = bool(path or args.log_fd) or not (
            args.json_output or args.field_separator
        )
        with self._translate_errors():
            # A separator from the command line need not be UTF-8.
            self._stream: TextIO = open(  # noqa: SIM115
                self._output, "a", encoding="utf-8", errors="surrogateescape", closefd=bool(path)
            )

    def close(self) -> None:
        with suppress(OSError):  # the failed write has reported the error
            self._stream.close()

    def print_interval(self, period: Period, timestamp: float) -> None:
        lines = self._build_lines([period])
        self._write_rows(self._layout.format_interval(lines, timestamp), [period])

    def print_totals(
        self, periods: Sequence[Period], cpu_seconds: tuple[float, float] | None
    ) -> None:
        times = ElapsedTimes([period.seconds for period in periods], cpu_seconds)
        self._write_rows(self._layout.format_totals(self._build_lines(periods), times), periods)

    def _build_lines(self, periods: Sequence[Period]) -> list[StatLine]:
        statuses, supported = self._session.statuses, self._session.snapshot.supported
        return list(self._reporter.build_lines(periods, statuses, supported))

    def _write_rows(self, rows: Iterable[str], periods: Sequence[Period]) -> None:
        reasons = {
            program_id: reason
            for period in periods
            for program_id, increase in period.counters.items()
            if (reason := get_uncounted_reason(increase))
        }
        statuses = (
            status._replace(runs_absent=reasons.get(program_id, ""))
            for program_id, status in self._session.statuses.items()
        )
        note = describe_gaps(statuses, self._reporter.scopes[0].covers_all_runs)
        if note not in self._logged_notes:
            self._logged_notes.add(note)
            log.warning("%s", note)
        if self._should_log_hooks and (hooks := describe_hooks(self._session.statuses.values())):
            self._should_log_hooks = False
            log.info("%s", hooks)
        with self._translate_errors():
            if self._must_truncate and os.path.isfile(self._output):
                self._stream.truncate(0)
            self._stream.write(self._header + "".join(f"{row}\n" for row in rows))
            self._stream.flush()
        self._must_truncate, self._header = False, ""

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            output = self._output
            name = repr(output) if isinstance(output, str) else f"descriptor {output}"
            message = f"cannot write to {name}: {error.strerror}; choose another output"
            raise UserError(message, CANNOT_WRITE) from None
