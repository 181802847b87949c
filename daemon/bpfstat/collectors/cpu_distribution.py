"""Estimates how programs' runs are distributed over CPUs, which the statistics do not report."""

import heapq
from collections.abc import Mapping

import numpy as np

from .arithmetic import Floats

_MAX_TRACKED_PROGRAMS = 16
_DECAY = 0.95  # at each collection
_MAX_SAMPLES = 1000  # so that a new distribution takes effect quickly
_BASE_LOAD = 0.05  # added to each CPU's utilization, since /proc/stat is coarse


def find_busiest_programs(rates: Mapping[int, float]) -> list[int]:
    return heapq.nlargest(_MAX_TRACKED_PROGRAMS, rates, key=rates.__getitem__)


class CpuDistribution:
    """Runs without samples are distributed in proportion to CPU utilization."""

    def __init__(self) -> None:
        self._samples: dict[int, Floats] = {}
        self._min_shares: dict[int, Floats] = {}
        self._prior: Floats = np.ones(1)

    def update(self, samples: Mapping[int, Floats], busy: Floats, online: Floats) -> None:
        """`samples` has the new sample counts by program id. All arrays are indexed by CPU."""
        self._prior = (weights := (busy + _BASE_LOAD) * online) / weights.sum()
        previous, self._samples, self._min_shares = self._samples, {}, {}
        for program_id, new_counts in samples.items():
            counts = _DECAY * previous.get(program_id, 0.0) + new_counts
            counts *= min(_MAX_SAMPLES / max(counts.sum(), 1), 1)
            # Subtract two standard deviations, so that sampling noise is not taken for imbalance.
            shares = np.maximum(counts - 2 * np.sqrt(counts), 0) / max(counts.sum(), 1)
            self._samples[program_id], self._min_shares[program_id] = counts, shares

    def get_busiest_cpu_load(self, totals: Mapping[int, float]) -> float:
        """Return the busiest CPU's part of `totals`, which are by program id."""
        load = np.zeros_like(self._prior)
        for program_id in self._min_shares.keys() & totals.keys():
            load += totals[program_id] * self._min_shares[program_id]
        return float((load + (sum(totals.values()) - load.sum()) * self._prior).max())
