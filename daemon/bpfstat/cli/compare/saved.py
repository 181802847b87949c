"""Reads the results that `stat -j` has saved."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Annotated, Literal

import msgspec

from ...errors import UserError
from ...model.counters import TIME
from ...model.counts import Count
from ...text import escape_text

EXIT_UNUSABLE = 2
MAX_MEBIBYTES = 256
SUM = "(sum)"  # the name of a result that was saved without --per-program

_OBJECT_START = re.compile(r'\{\s*(?:"|$)')
_REMEDY = "save one with `bpfstat stat -b SEL --per-program -j -o FILE`"

_NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class SavedLine(msgspec.Struct, rename="kebab", gc=False):
    """One count. Files of 0.1.0 lack the type, owner, standard error, `repeats` and `includes`."""

    event: str
    counter_value: str | float
    pcnt_running: Annotated[float, msgspec.Meta(ge=0, le=100)]
    unit: Literal["", "msec"] = ""
    prog_name: str = SUM
    prog_id: int | None = None
    prog_type: str | None = None
    prog_owner: str | None = None
    interval: float | None = None
    cpu: str | int | None = None
    variance: _NonNegative = 0.0
    repeats: Annotated[int, msgspec.Meta(ge=1, le=10**9)] = 1
    runs: _NonNegative = 0.0
    per_run: _NonNegative | None = None
    per_run_error: _NonNegative = 0.0
    per_run_stderr: _NonNegative | None = None
    includes: str = ""  # the kind of callee whose cost is in the count
    raw: bool = False

    def __post_init__(self) -> None:
        self.prog_name = self.prog_name.strip()
        if self.prog_id is not None and self.prog_name == SUM:
            raise ValueError("it has a `prog-id` but no `prog-name`")
        if self.counter_value not in ("<not counted>", "<not supported>"):
            try:
                self.counter_value = msgspec.convert(self.counter_value, _NonNegative, strict=False)
            except msgspec.ValidationError:
                raise ValueError(f"`counter-value` is {self.counter_value!r:.40}") from None

    @property
    def label(self) -> str:
        return TIME if self.unit == "msec" else self.event

    @property
    def series(self) -> tuple[int | None, str, str]:
        return self.prog_id, self.prog_name, self.label

    @property
    def value(self) -> float | None:
        return None if isinstance(self.counter_value, str) else self.counter_value

    @property
    def count(self) -> Count | None:
        """Return the count over all repetitions, or None if the line has no cost per run."""
        if self.value is None or self.per_run is None or not (runs := self.runs * self.repeats):
            return None
        measured, error = runs * self.pcnt_running / 100, runs * self.per_run_error
        return Count(self.per_run * runs, runs=runs, measured=measured, error=error)

    @property
    def standard_error(self) -> float:
        """Return the standard error per run, falling back to perf's deviation of the total."""
        if self.per_run_stderr is not None:
            return self.per_run_stderr
        return (self.per_run or 0.0) * self.variance / 100


@contextmanager
def _add_path_to_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"cannot use {path!r}: {cause}; {_REMEDY}", EXIT_UNUSABLE) from None


def read_result(path: str, text: str | None = None) -> list[SavedLine]:
    """Return the lines of a file or of its `text`, without redundant ones."""
    text = read_text(path) if text is None else text
    with _add_path_to_errors(path):
        if not (lines := list(_parse_lines(text))):
            raise UserError("it has no JSON lines of counts")
    # A summary repeats its intervals, and cpu-clock repeats task-clock.
    summarized = {line.series for line in lines if line.interval is None}
    lines = [line for line in lines if line.interval is None or line.series not in summarized]
    names = {line.series: line.event for line in lines}
    lines = [line for line in lines if names[line.series] == line.event]
    _divide_sums([line for line in lines if line.prog_name == SUM])
    return lines


def _divide_sums(lines: list[SavedLine]) -> None:
    """Set the cost per run of a sum's lines, which have only perf's keys, from run counts."""
    runs = defaultdict(list)
    for line in lines:
        if line.event == "runs" and line.value is not None:
            runs[line.interval, line.cpu].append(line.value)
    for line in lines:
        if line.event not in ("runs", "dropped") and line.value is not None:
            line.runs = fmean(runs[line.interval, line.cpu] or [0])
            line.per_run = Count(line.value * (1e6 if line.unit else 1), runs=line.runs).per_run


def read_text(path: str) -> str:
    with (
        _add_path_to_errors(path),
        open(0 if path == "-" else path, "rb", closefd=path != "-") as file,
    ):
        data = bytearray()
        # read(size) allocates `size` bytes in advance, however short the file is.
        while chunk := file.read(2**20):
            data += chunk
            if len(data) > MAX_MEBIBYTES * 2**20:
                raise UserError(f"it is larger than {MAX_MEBIBYTES} MiB")
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
        if "\0" in text:
            raise UserError("it is not text in UTF-8, or in UTF-16 with a byte order mark")
    return text


def _parse_lines(text: str) -> Iterator[SavedLine]:
    """Find the objects among other lines of standard error, or in any layout that jq gives."""
    decoder, position = json.JSONDecoder(), 0
    while match := _OBJECT_START.search(text, position):
        try:
            members, position = decoder.raw_decode(text, match.start())
            # Other objects add a ratio to the line before, or are the command's own output.
            if "counter-value" in members or "per-run" in members:
                yield msgspec.convert(members, SavedLine, strict=False)
        except (ValueError, RecursionError) as error:
            line_number = text.count("\n", 0, match.start()) + 1
            cause = escape_text(getattr(error, "msg", str(error)))
            raise UserError(f"line {line_number} is not a count of `stat -j` ({cause})") from None
