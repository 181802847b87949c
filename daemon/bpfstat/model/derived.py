"""Derives the ratios that `perf stat` prints beside its counts."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from .counters import TIME, get_ratio

WALL = "(wall)"  # the label of the elapsed time, in nanoseconds

_STALL_EVENTS = ("stalled-cycles-frontend", "stalled-cycles-backend")
_PERCENT_METRICS = {
    "stalled-cycles-frontend": ("cycles", "frontend cycles idle"),
    "stalled-cycles-backend": ("cycles", "backend cycles idle"),
    "branch-misses": ("branches", "of all branches"),
    "cache-misses": ("cache-references", "of all cache refs"),
    "L1-dcache-load-misses": ("L1-dcache-loads", "of all L1-dcache accesses"),
    "L1-icache-load-misses": ("L1-icache-loads", "of all L1-icache accesses"),
    "LLC-load-misses": ("LLC-loads", "of all LL-cache accesses"),
    "dTLB-load-misses": ("dTLB-loads", "of all dTLB cache accesses"),
    "iTLB-load-misses": ("iTLB-loads", "of all iTLB cache accesses"),
}


class MetricForm(Enum):
    RATE = auto()
    RATIO = auto()
    PERCENT = auto()


class DerivedMetric(NamedTuple):
    value: float
    unit: str
    form: MetricForm = MetricForm.RATE


def derive_metrics(label: str, count: float, others: Mapping[str, float]) -> list[DerivedMetric]:
    """Return an event's ratios to `others`, by label, except where the base is missing or 0."""
    ratios: list[tuple[float | None, str, MetricForm]]
    if label == TIME:
        ratios = [(get_ratio(count, others.get(WALL)), "CPUs utilized", MetricForm.RATE)]
    elif label == "cycles":
        ratios = [(get_ratio(count, others.get(TIME)), "GHz", MetricForm.RATE)]
    elif label == "instructions":
        stalled = max(others.get(event, 0.0) for event in _STALL_EVENTS)
        ratios = [
            (get_ratio(count, others.get("cycles")), "insn per cycle", MetricForm.RATIO),
            (get_ratio(stalled or None, count), "stalled cycles per insn", MetricForm.RATIO),
        ]
    elif label in _PERCENT_METRICS:
        base, unit = _PERCENT_METRICS[label]
        ratios = [(get_ratio(100 * count, others.get(base)), unit, MetricForm.PERCENT)]
    else:
        rate = get_ratio(1e9 * count, others.get(TIME))
        return [] if rate is None else [_scale_rate(rate)]
    return [DerivedMetric(value, unit, form) for value, unit, form in ratios if value is not None]


def _scale_rate(rate: float) -> DerivedMetric:
    power = sum(rate > 1000**exponent for exponent in (1, 2, 3))
    return DerivedMetric(rate / 1000**power, ("", "K", "M", "G")[power] + "/sec")
