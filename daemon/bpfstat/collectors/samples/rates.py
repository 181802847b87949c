"""How often each CPU is sampled."""

import numpy as np

from ...config.settings import UNLIMITED
from ..arithmetic import Floats

IDLE_RATE = 10.0  # samples per second; above 0, so that a burst on an idle CPU can be sampled
_FULL_RATE, _UNLIMITED_RATE = 250.0, 1000.0
_MAX_HOST_RATE, _MAX_UNLIMITED_HOST_RATE = 4000.0, 16000.0  # for all CPUs together
_IDLE_LOAD, _FULL_LOAD = 0.02, 0.12  # of a CPU
_LOAD_DECAY = 0.75  # the factor per second


def compute_recent_load(previous: Floats | float, busy: Floats, seconds: float) -> Floats:
    """The load decays slowly, so that a task that migrates back is sampled at a high rate."""
    load: Floats = np.maximum(busy, previous * _LOAD_DECAY**seconds)
    return load


def compute_full_rate(budget: float) -> float:
    return _UNLIMITED_RATE if budget >= UNLIMITED else _FULL_RATE


def compute_sampling_rates(busy: Floats | None, cpu_count: int, budget: float) -> Floats:
    """Return the target rate of each CPU. `busy` is their utilization, if known."""
    rates = np.full(cpu_count, compute_full_rate(budget))
    if busy is not None and budget < UNLIMITED:
        rates = np.interp(busy, (0, _IDLE_LOAD, _FULL_LOAD), (IDLE_RATE, IDLE_RATE, _FULL_RATE))
    cap = _MAX_UNLIMITED_HOST_RATE if budget >= UNLIMITED else _MAX_HOST_RATE
    rates *= min(cap / max(float(rates.sum()), 1), 1)
    return rates
