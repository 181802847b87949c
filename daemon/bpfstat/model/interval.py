"""A row's increase between two snapshots, from which `stat`, `latency` and `top` all start."""

from .counters import RUN_SECONDS, RUNS, TIMED_RUNS, CounterKey, CounterKind, Counters
from .snapshot import Row

FEW_WINDOWS = "few_windows"
_MAX_LAG_RATIO = 0.25


def get_increase(earlier: Row | None, later: Row, seconds: float, lag_seconds: float) -> Counters:
    """Return the increase of each counter that was measured over the last `seconds`.

    `earlier` is None for a new row. `lag_seconds` is the increase of `Snapshot.window_lag`. If the
    runs do not cover the interval they are missing, and `get_uncounted_reason` says why.
    """
    before = earlier.totals if earlier else {}
    increase = {key: total - before.get(key, 0) for key, total in later.counters.items()}
    reasons = [m.runs_absent for row in (earlier, later) if row for m in row.members]
    if abs(lag_seconds) > seconds * _MAX_LAG_RATIO and any(m.runs_lag for m in later.members):
        reasons.append(FEW_WINDOWS)
    increase |= {
        CounterKey(CounterKind.UNCOUNTED_RUNS, reason): 1.0 for reason in reasons if reason
    }
    if get_uncounted_reason(increase):
        for key in (RUNS, TIMED_RUNS, RUN_SECONDS):
            increase.pop(key, None)
    return increase


def get_uncounted_reason(increase: Counters) -> str:
    """Return why an interval has no run count, if a method saw runs that it could not count."""
    keys = (key for key, amount in increase.items() if amount > 0)
    return next((str(key.detail) for key in keys if key.kind is CounterKind.UNCOUNTED_RUNS), "")
