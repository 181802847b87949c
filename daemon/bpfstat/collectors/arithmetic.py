"""Estimates totals and rates from partial measurements."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..model.snapshot import Estimate

Floats = NDArray[np.float64]

_MIN_RATE_SECONDS = 0.2


class Scaled(NamedTuple):
    amounts: Floats
    runs: Floats  # to which the amounts are scaled


def scale_up(sums: Floats, measured: Floats, runs: Floats) -> Scaled:
    """Scale `sums` over `measured` runs to all `runs`. Rows are events, and columns are CPUs.

    Each CPU is scaled separately, because multiplexing and load differ between them. One that
    measured nothing takes the mean of the others. If none did, the runs are left unaccounted for.
    """
    is_measured = measured > 0
    if not np.count_nonzero(measured != runs):  # the usual case
        return Scaled(sums * is_measured, runs)
    measured_total = measured.sum(axis=1, keepdims=True)
    unknown = measured_total == 0
    mean = (sums * is_measured).sum(axis=1, keepdims=True) / (measured_total + unknown)
    amounts = np.where(is_measured, sums * (runs / (measured + ~is_measured)), mean * runs)
    return Scaled(amounts, runs * ~unknown)


def subtract_overhead(gross: float, runs: float, overhead: float) -> float:
    """Subtract our overhead from each run. The result is never negative, so counters only rise."""
    return max(gross - runs * overhead, 0.0)


def compute_rate(amount: float, seconds: float, previous: float) -> float:
    """Return `amount` per second. If `seconds` is short, blend it with the `previous` rate."""
    span = max(seconds, _MIN_RATE_SECONDS)
    return (amount + previous * (span - seconds)) / span


def summarize_values(values: Iterable[float]) -> Estimate:
    """Return the median of repeated measurements, and their spread."""
    ordered = sorted(values)
    if not ordered:
        return Estimate(0.0, 0.0)
    low, middle, high = (ordered[int(len(ordered) * share)] for share in (0.15, 0.5, 0.85))
    # An interrupt only ever adds to a measurement, so the lower half bounds the spread.
    return Estimate(middle, max(min(high - middle, 3 * (middle - low)), middle - low))
