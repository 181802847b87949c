"""Formats a histogram as the table of `perf ftrace latency`, or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...config.scale import Scale
from ...model.histogram import Histogram
from ...text import escape_text

_BAR_WIDTH = 46
_DEFAULT_ROWS = 22
_UNITS = ("ns", "us", "ms", " s")
_PERCENTILES = (50, 90, 99, 99.9)


@dataclass(frozen=True)
class BucketLayout:
    scale: Scale
    unit_ns: int  # 1 or 1000
    bucket_count: int  # the last one has no upper bound
    has_max_latency: bool  # show every bucket, because --max-latency has set the last
    hide_empty: bool = False


class LatencyResult(NamedTuple):
    name: str
    histogram: Histogram | None  # None: there is only a mean
    runs: float | None
    seconds: float | None
    dropped: float | None = None  # by the filter
    measured_ratio: float = 1.0  # the share of the runs that was not estimated
    program_id: int | None = None
    skipped: float = 0.0  # the calls, by any process, for which the kernel skipped the probe
    mean_ns: float | None = None


class _Row(NamedTuple):
    low: int
    high: int | None
    runs: int


def format_text(result: LatencyResult, layout: BucketLayout) -> str:
    id_suffix = f" (id {result.program_id})" if result.program_id else ""
    lines, histogram = [f"# {escape_text(result.name)}{id_suffix}"], result.histogram
    if histogram and histogram.count:
        lines.append(f"# {'  DURATION    ':>14} | {'COUNT':>10} | {'GRAPH':<{_BAR_WIDTH}} |")
        for row in _iter_rows(histogram, layout):
            bar = "#" * int(_BAR_WIDTH * row.runs / histogram.count)
            lines.append(f"  {_format_range(row, layout)} | {row.runs:10d} | {bar:<{_BAR_WIDTH}} |")
    elif not result.runs:
        lines.append("No data found")
    fields = {}
    if (mean := result.mean_ns) is not None:
        count = histogram.count if histogram else result.runs
        fields = {"count": f"{count:.0f}", "mean": _format_duration(mean)}
    for name, ns in _get_percentiles(histogram, layout).items():
        fields[name] = f"about {_format_duration(ns)}"
    if result.measured_ratio < 0.9995:
        fields["measured"] = f"{result.measured_ratio:.1%} of runs"
    elif histogram and (untimed := round((result.runs or 0) - histogram.count)) > 0:
        fields["not timed"] = f"{untimed}, whose return was not seen"
    if result.skipped:
        fields["skipped"] = f"{result.skipped:.0f} of any process, by the kernel"
    if result.dropped is not None:
        fields["dropped"] = f"{result.dropped:.0f}, by the filter"
    return "\n".join([*lines, *[""] * bool(fields), *(f"{k:>11}: {v}" for k, v in fields.items())])


def format_json(result: LatencyResult, layout: BucketLayout) -> str:
    histogram = result.histogram
    return json.dumps(
        {
            "name": result.name,
            "prog_id": result.program_id,
            "runs": _round_optional(result.runs),
            "count": _round_optional(histogram.count if histogram else None),
            "dropped": _round_optional(result.dropped),
            "skipped": _round_optional(result.skipped),
            "measured_ratio": result.measured_ratio,
            "sum_ns": _round_optional(None if result.seconds is None else result.seconds * 1e9),
            "mean_ns": result.mean_ns,
            **{f"{name}_ns": ns for name, ns in _get_percentiles(histogram, layout).items()},
            "buckets": histogram
            and [{"le_ns": row.high, "count": row.runs} for row in _iter_rows(histogram, layout)],
        }
    )


def _iter_rows(histogram: Histogram, layout: BucketLayout) -> Iterator[_Row]:
    row_count = layout.bucket_count
    if not layout.has_max_latency:
        row_count = min(row_count, max(_DEFAULT_ROWS, max(histogram.counts, default=0) + 2))
    cumulative = [
        0,
        *map(round, histogram.get_cumulative_counts(row_count - 1)),
        round(histogram.count),
    ]
    edges = [0, *map(layout.scale.get_edge, range(row_count - 1))]
    for bucket, low in enumerate(edges):
        runs = cumulative[bucket + 1] - cumulative[bucket]
        if runs or not layout.hide_empty:
            yield _Row(low, edges[bucket + 1] if bucket + 1 < row_count else None, runs)


def _format_range(row: _Row, layout: BucketLayout) -> str:
    """As in perf, power-of-two bounds move to the next unit at 1024."""
    low, high = row.low // layout.unit_ns, (row.high or 0) // layout.unit_ns
    unit = int(layout.unit_ns > 1)
    while layout.scale == Scale(layout.unit_ns) and low >= 1024 and unit < len(_UNITS) - 1:
        low, high, unit = low >> 10, high >> 10, unit + 1
    return f"{low:4d} - {high or '...':<4} {_UNITS[unit]}"


def _get_percentiles(histogram: Histogram | None, layout: BucketLayout) -> dict[str, float]:
    """Return the percentiles that have two runs above them and lie below the last bucket."""
    supported = (n for n in _PERCENTILES if histogram and histogram.count * (100 - n) >= 199)
    quantiles = {
        f"p{n}": histogram and histogram.get_quantile(n / 100, layout.scale) for n in supported
    }
    return {
        name: ns
        for name, ns in quantiles.items()
        if ns and ns <= layout.scale.get_edge(layout.bucket_count - 2)
    }


def _format_duration(ns: float) -> str:
    unit = sum(ns >= 1000**power for power in range(1, len(_UNITS)))
    return f"{ns / 1000**unit:.4g} {_UNITS[unit].strip()}"


def _round_optional(value: float | None) -> int | None:
    return None if value is None else round(value)
