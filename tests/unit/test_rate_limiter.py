"""The CPU token bucket, with simulated clocks."""

from types import SimpleNamespace

import pytest

from bpfstat.rate_limiter import CpuRateLimiter


@pytest.fixture
def clocks():
    return SimpleNamespace(wall=0.0, cpu=0.0)


@pytest.fixture
def limiter(clocks):
    return CpuRateLimiter(0.125, 1.0, 60.0, lambda: clocks.wall, lambda: clocks.cpu)


def test_idle_time_accumulates_no_more_than_the_burst(limiter, clocks):
    limiter.charge(1.0)
    clocks.wall = 1000.0
    limiter.charge(1.0)
    assert limiter.is_available()
    limiter.charge(0.5)
    assert (limiter.is_available(), limiter.available_at) == (False, 1004.0)


def test_a_periodic_task_gets_its_share(limiter, clocks):
    cpu_seconds = 0.0
    for clocks.wall in range(801):
        if limiter.is_available():
            limiter.charge(0.5)
            cpu_seconds += 0.5
    assert (
        cpu_seconds == 800 * 0.125 + 1.0 + 0.5
    )  # the share, the burst and the final excess charge


def test_debt_beyond_the_maximum_delay_is_dropped(limiter, clocks):
    limiter.charge(1e6)
    assert limiter.available_at == 60.0
    clocks.wall = 60.0
    assert limiter.is_available()
    limiter.charge(0.125)
    assert limiter.available_at == 61.0


def test_a_block_that_raises_is_charged(limiter, clocks):
    with pytest.raises(OSError, match="failed"), limiter.measure():
        clocks.cpu += 2.0
        raise OSError("failed")
    assert limiter.available_at == 8.0
