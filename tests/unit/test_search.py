"""The rate limit of label searches, with simulated clocks."""

from functools import partial
from types import SimpleNamespace

import pytest

from bpfstat.discover import search
from bpfstat.rate_limiter import CpuRateLimiter

PROGRAM = SimpleNamespace(id=1, own=False, type="xdp", loaded_at=0.0)


@pytest.fixture
def measure_pass(monkeypatch):
    """Return the duration of a pass whose steps take `step_seconds`, at 1 slice per second."""
    clocks = SimpleNamespace(wall=0.0, cpu=0.0)
    wall, cpu = lambda: clocks.wall, lambda: clocks.cpu
    monkeypatch.setattr(search, "_read_clock", wall)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=cpu, thread_time=cpu))
    limiter_class = partial(CpuRateLimiter, clock=wall, cpu_clock=cpu)
    monkeypatch.setattr(search, "CpuRateLimiter", limiter_class)

    def measure(step_seconds, exempt_seconds=0.0):
        def run_steps(_requested, _programs):
            for seconds in step_seconds:
                clocks.cpu += seconds
                yield None

        label_search, started_at = (
            search.Search(run_steps, period_seconds=300, exempt_seconds=exempt_seconds),
            clocks.wall,
        )
        label_search.track([PROGRAM], [])
        while not label_search.results:
            label_search.run_pending({PROGRAM.id: PROGRAM}, 0.03)
            clocks.wall += 1
        return clocks.wall - started_at

    return measure


def test_a_long_pass_finishes_without_the_limit_after_ten_minutes(measure_pass):
    # At 0.1% of a CPU, these 10 s would take close to three hours.
    assert 600 < measure_pass([0.05] * 200) < 600 + 200


def test_exempt_seconds_cover_only_the_first_step(measure_pass):
    assert measure_pass([3.0, 0.05], exempt_seconds=4.0) == 2
    assert measure_pass([0.05, 3.0], exempt_seconds=4.0) == 61
