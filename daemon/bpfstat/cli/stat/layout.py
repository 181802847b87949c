"""Formats the lines of `stat` in perf's three layouts: text, CSV and JSON."""

import json
import locale
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...config.event import EventSource
from ...model.counters import get_ratio
from ...model.counts import compute_standard_error
from ...model.derived import DerivedMetric, MetricForm
from ...model.program import Program
from ...text import escape_text
from .report import PerRunCost, StatLine

_COUNT_WIDTH, _UNIT_WIDTH, _EVENT_WIDTH, _COMMENT_WIDTH = 18, 4, 32, 38
_INTERVALS_PER_HEADER = 26
_METRIC_FORMATS = {
    MetricForm.RATE: "{:8.3f}",
    MetricForm.RATIO: "{:7.2f} ",
    MetricForm.PERCENT: "{:7.2f}%",
}


class ElapsedTimes(NamedTuple):
    """The times that the text layout prints below its totals."""

    seconds: Sequence[float]  # the elapsed time of each repetition
    cpu_seconds: tuple[float, float] | None = None  # the command's, in user space and the kernel


@dataclass
class TextLayout:
    selectors: str
    group_digits: bool = True
    repeated: bool = False
    _interval_count: int = 0

    def format_interval(self, lines: Sequence[StatLine], timestamp: float) -> Iterator[str]:
        if not lines:  # No program has been loaded yet.
            return
        width = _get_program_width(lines)
        if self._interval_count % _INTERVALS_PER_HEADER == 0:
            columns = f"{'program':{width}}" * bool(width) + "cpu    " * (lines[0].cpu is not None)
            yield f"#{'time':>15} {columns}{'counts':>{_COUNT_WIDTH}} unit events"
        self._interval_count += 1
        for line in lines:
            yield from self._format_line(line, f"{timestamp:16.9f} ", width)

    def format_totals(self, lines: Sequence[StatLine], times: ElapsedTimes) -> Iterator[str]:
        if not self._interval_count:
            suffix = f" ({len(times.seconds)} runs)" * self.repeated
            title = f"Performance counter stats for 'BPF program(s) {escape_text(self.selectors)}'"
            yield f"\n {title}{suffix}:\n"
        width = _get_program_width(lines)
        for line in lines:
            yield from self._format_line(line, "", width)
        yield f"\n {self._format_elapsed(times.seconds)}\n"
        if times.cpu_seconds:
            yield " {:17.9f} seconds user\n {:17.9f} seconds sys\n\n".format(*times.cpu_seconds)

    def _format_line(self, line: StatLine, prefix: str, program_width: int) -> Iterator[str]:
        if line.status:
            prefix += f"{_format_title(line.status.program):{program_width}}"
        if line.cpu is not None:
            prefix += f"CPU{line.cpu:<3} "
        value = line.value
        if not isinstance(value, str):
            value = locale.format_string(f"%.{_get_precision(line)}f", value, self.group_digits)
        unit, event = _get_unit(line), line.event.name
        left = f"{value:>{_COUNT_WIDTH}} {unit:{_UNIT_WIDTH}} {event:{_EVENT_WIDTH}}"
        first, *others = _format_comments(line) or [""]
        running = f"  ({_format_running(line)}%)".replace("  (100.00%)", "")
        yield f"{prefix}{left}{first:{_COMMENT_WIDTH}}{_format_deviation(line.deviation)}{running}"
        for comment in others:
            yield f"{prefix}{'':{_COUNT_WIDTH + _UNIT_WIDTH + _EVENT_WIDTH + 2}}{comment}"

    def _format_elapsed(self, seconds: Sequence[float]) -> str:
        mean, error = sum(seconds) / len(seconds), compute_standard_error(seconds)
        if not self.repeated:
            return f"{mean:17.9f} seconds time elapsed"
        digits = 2 + max(math.ceil(-math.log10(error)), 0) if error else 9
        deviation = _format_deviation(get_ratio(100 * error, mean))
        return f"{mean:17.{digits}f} +- {error:.{digits}f} seconds time elapsed{deviation}"


@dataclass
class CsvLayout:
    separator: str
    mark_totals: bool = False
    repeated: bool = False

    def format_interval(self, lines: Sequence[StatLine], timestamp: float) -> Iterator[str]:
        for line in lines:
            yield from self._format_line(line, [f"{timestamp:.9f}"])

    def format_totals(self, lines: Sequence[StatLine], times: ElapsedTimes) -> Iterator[str]:
        for line in lines:
            yield from self._format_line(line, ["summary"] * self.mark_totals)

    def _format_line(self, line: StatLine, prefix: list[str]) -> Iterator[str]:
        if line.status:
            prefix += [str(line.status.program.id), escape_text(line.status.program.name)]
        if line.cpu is not None:
            prefix.append(f"CPU{line.cpu}")
        fields = [_format_value(line, _get_precision(line)), _get_unit(line), line.event.name]
        fields += [f"{line.deviation:.2f}%"] * self.repeated
        fields += [str(_get_running_ns(line)), _format_running(line)]
        comments = [[_format_metric(metric).strip(" %"), metric.unit] for metric in line.derived]
        for comment in comments or [["", ""]]:
            yield self.separator.join([*prefix, *fields, *comment])
            fields = [""] * len(fields)


@dataclass
class JsonLayout:
    repeated: bool = False
    raw: bool = False

    def format_interval(self, lines: Sequence[StatLine], timestamp: float) -> Iterator[str]:
        for line in lines:
            yield from self._format_line(line, {"interval": f"{timestamp:.9f}"})

    def format_totals(self, lines: Sequence[StatLine], times: ElapsedTimes) -> Iterator[str]:
        for line in lines:
            yield from self._format_line(line, {}, len(times.seconds))

    def _format_line(
        self, line: StatLine, prefix: dict[str, str], repeats: int = 1
    ) -> Iterator[str]:
        """Format each member by hand, since perf gives each number its own precision."""
        if line.status:
            program = line.status.program
            prefix |= {"prog-id": str(program.id), "prog-name": json.dumps(program.name)}
            prefix["prog-type"] = json.dumps(program.type)
            prefix["prog-owner"] = json.dumps(line.status.owner)
        if line.cpu is not None:
            prefix["cpu"] = json.dumps(str(line.cpu))
        members = {
            "counter-value": json.dumps(_format_value(line, 6)),
            "unit": json.dumps(_get_unit(line)),
            "event": json.dumps(line.event.name),
            **({"variance": f"{line.deviation:.2f}"} if self.repeated else {}),
            "event-runtime": str(_get_running_ns(line)),
            "pcnt-running": _format_running(line),
        }
        suffix = {"sampled": "true"} if line.counted.sampled_ns else {}
        suffix |= {"includes": json.dumps(line.includes)} if line.includes else {}
        if line.status and (cost := line.cost):
            numbers = {
                "runs": line.counted.runs,
                "per-run": cost.amount,
                "per-run-error": cost.error,
                "per-run-stderr": cost.standard_error,
            }
            suffix |= {name: f"{n:.6f}" for name, n in numbers.items() if n is not None}
            suffix |= {"repeats": str(repeats)} if repeats > 1 else {}
            suffix |= {"raw": "true"} if self.raw else {}
        for derived in line.derived or [DerivedMetric(0.0, "")]:
            comment = {
                "metric-value": f'"{derived.value:f}"',
                "metric-unit": json.dumps(derived.unit),
            }
            pairs = (prefix | members | comment | suffix).items()
            yield "{" + ", ".join([f'"{name}" : {text}' for name, text in pairs]) + "}"
            members, suffix = {}, {}


StatLayout = TextLayout | CsvLayout | JsonLayout


def _get_unit(line: StatLine) -> str:
    return "msec" if line.event.source is EventSource.CLOCK else ""


def _get_precision(line: StatLine) -> int:
    return 2 if _get_unit(line) else 0


def _format_value(line: StatLine, decimals: int) -> str:
    return line.value if isinstance(line.value, str) else f"{line.value:.{decimals}f}"


def _format_running(line: StatLine) -> str:
    return f"{100 * line.counted.share:.2f}"


def _get_running_ns(line: StatLine) -> int:
    return round(line.counted.ns * line.counted.share)


def _format_metric(derived: DerivedMetric) -> str:
    return _METRIC_FORMATS[derived.form].format(derived.value)


def _format_comments(line: StatLine) -> list[str]:
    if line.costs:
        # An event that counted 0 already shows that on its own line.
        return [_format_per_run(cost) for cost in line.costs if cost.amount or cost.name == "ns"]
    if line.counted.below_resolution:
        return [" # below resolution"]
    return [f" # {_format_metric(metric)} {metric.unit}" for metric in line.derived]


def _format_per_run(cost: PerRunCost) -> str:
    if cost.below_resolution:
        return f" # below resolution: {cost.name} per run"
    return f" # {cost.amount:8.2f} {cost.name} per run"


def _format_deviation(percent: float | None) -> str:
    return f"  ( +-{percent:6.2f}% )" if percent else ""


def _format_title(program: Program) -> str:
    return f"{escape_text(program.name)}-{program.id}"


def _get_program_width(lines: Sequence[StatLine]) -> int:
    titles = [_format_title(line.status.program) for line in lines if line.status]
    return max(map(len, [*titles, "program"])) + 1 if titles else 0
