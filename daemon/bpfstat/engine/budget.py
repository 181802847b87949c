"""Allocates the budget. Demands and the budget are shares of one CPU, and time is an argument."""

from collections.abc import Hashable, Mapping

from ..config.settings import UNLIMITED

_SAMPLER_FRACTION, _MAX_SAMPLER_SHARE = 0.3, 0.05
# Subsampling aims below the budget, and the rest repays what was spent before it began.
_TARGET_FRACTION = 0.5
_MAX_DEBT_SECONDS = 30.0  # in seconds of the budget


def compute_fair_shares[Consumer: Hashable](
    demands: Mapping[Consumer, float], available: float
) -> dict[Consumer, float]:
    """Return the part of each demand that is met. Small ones are met whole, large ones equally."""
    shares = {}
    for served_count, consumer in enumerate(sorted(demands, key=demands.__getitem__)):
        demand = demands[consumer]
        granted = min(demand, available / (len(demands) - served_count))
        shares[consumer] = granted / demand if demand else 1.0
        available -= granted
    return shares


class Budget[Consumer: Hashable]:
    def __init__(self, sampler: Consumer, now: float) -> None:
        """`sampler` is served first, since CPU time and estimated run counts depend on it."""
        self._sampler, self._planned_at = sampler, now
        self._debt_seconds = 0.0
        self._peaks: dict[Consumer, float] = {}
        self._shares: dict[Consumer, float] = {}

    def allocate_shares(
        self, demands: Mapping[Consumer, float], budget: float, now: float
    ) -> dict[Consumer, float]:
        """`demands` are the recent costs of measuring everything. Return the share allowed."""
        spent = sum(demand * self._shares.get(key, 1.0) for key, demand in demands.items())
        debt = self._debt_seconds + (spent - budget) * (now - self._planned_at)
        self._debt_seconds, self._planned_at = min(max(debt, 0.0), budget * _MAX_DEBT_SECONDS), now

        sampler_demand = demands.get(self._sampler, 0.0)
        sampling = min(sampler_demand, budget * _SAMPLER_FRACTION, _MAX_SAMPLER_SHARE)
        # While `_debt_seconds` > 0, plan with the peak demand, or every burst would overspend.
        peaks = self._peaks if self._debt_seconds else {}
        self._peaks = {
            key: max(demand, peaks.get(key, 0.0))
            for key, demand in demands.items()
            if key != self._sampler
        }
        available = budget - sampling
        if budget >= UNLIMITED or sum(self._peaks.values()) <= available:
            self._shares = dict.fromkeys(self._peaks, 1.0)
        else:
            self._shares = compute_fair_shares(self._peaks, available * _TARGET_FRACTION)
        if self._sampler in demands:
            self._shares[self._sampler] = sampling / sampler_demand if sampler_demand else 1.0
        return self._shares
