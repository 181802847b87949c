import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.collectors.cpu_distribution import CpuDistribution
from bpfstat.collectors.samples.rates import compute_recent_load, compute_sampling_rates
from bpfstat.engine.budget import Budget, compute_fair_shares

BUDGET, SAMPLER = 0.01, {"sampler": 0.003}
DEMANDS = st.dictionaries(st.integers(), st.floats(0, 100), max_size=20)


def allocate_shares(demands, budget=BUDGET):
    return Budget("sampler", now=0).allocate_shares(demands, budget, now=0)


@given(DEMANDS, st.floats(0, 1))
def test_shares_are_positive_and_never_exceed_the_budget(demands, sampler_demand):
    demands["sampler"] = sampler_demand
    shares = allocate_shares(demands)
    assert sum(demands[key] * shares[key] for key in demands) <= BUDGET * 1.000001
    assert sampler_demand * shares["sampler"] <= BUDGET / 3
    assert all(0 < share <= 1 for share in shares.values())


@given(DEMANDS)
def test_an_unlimited_budget_gives_every_consumer_a_share_of_one(demands):
    assert set(allocate_shares(demands | SAMPLER, budget=1.0).values()) == {1}


def test_demands_within_the_budget_get_a_share_of_one():
    assert set(allocate_shares({"a": 0.004, "b": 0.003} | SAMPLER).values()) == {1}


def test_a_low_rate_program_stays_exact_alongside_high_rate_programs():
    shares = compute_fair_shares({"low": 0.001, "high": 0.3, "extreme": 3}, 0.007)
    assert shares == pytest.approx({"low": 1, "high": 0.01, "extreme": 0.001})


@pytest.mark.parametrize("period_seconds", [2, 10, 60])
def test_periodic_bursts_stay_within_the_budget_on_average(period_seconds):
    budget, share, overhead_seconds = Budget("sampler", now=0), 1.0, 0.0
    for poll_index in range(1, 3601):  # 3 polls per second
        demand = 0.5 if poll_index % (3 * period_seconds) < 3 else 0.0
        overhead_seconds += (demand * share + SAMPLER["sampler"]) / 3
        share = budget.allocate_shares({"a": demand} | SAMPLER, BUDGET, now=poll_index / 3)["a"]
    assert overhead_seconds / 1200 <= BUDGET * 1.03


def test_the_share_returns_to_one_within_a_minute_of_the_peak_demand():
    budget = Budget("sampler", now=0)
    assert budget.allocate_shares({"a": 100} | SAMPLER, BUDGET, now=1)["a"] < 0.01
    assert budget.allocate_shares({"a": 0} | SAMPLER, BUDGET, now=2)["a"] < 0.01
    assert budget.allocate_shares({"a": 0} | SAMPLER, BUDGET, now=60)["a"] == 1


def test_an_idle_cpu_is_sampled_rarely_and_a_busy_one_often():
    assert compute_sampling_rates(np.array([0, 0.015, 0.5]), 3, BUDGET).tolist() == [10, 10, 250]


def test_a_cpu_that_a_task_has_just_left_is_still_sampled_often():
    loads = [compute_recent_load(np.ones(1), np.zeros(1), seconds) for seconds in (5, 15)]
    assert [compute_sampling_rates(load, 1, BUDGET)[0] for load in loads] == [250, 10]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=1024))
def test_the_total_sampling_rate_is_capped_and_every_cpu_is_sampled(utilization):
    rates = compute_sampling_rates(np.array(utilization), len(utilization), BUDGET)
    assert rates.sum() <= 4000.001
    assert rates.min() > 0


def compute_busiest_cpu_share(samples, utilization):
    distribution = CpuDistribution()
    distribution.update(
        {1: np.array(samples, float)}, np.array(utilization, float), np.ones(len(utilization))
    )
    return distribution.get_busiest_cpu_load({1: 1.0})


def test_sampling_noise_does_not_make_a_uniform_load_appear_skewed():
    generator = np.random.default_rng(1)
    shares = [
        compute_busiest_cpu_share(generator.multinomial(count, [1 / 8] * 8), [0.1] * 8)
        for count in (1, 5, 20, 100, 1000)
        for _ in range(200)
    ]
    assert np.quantile(shares, 0.99) < 2 / 8


def test_samples_or_utilization_identify_a_single_busy_cpu():
    assert compute_busiest_cpu_share([250, *[0] * 63], [1] * 64) > 0.85
    assert compute_busiest_cpu_share([0] * 8, [1, *[0] * 7]) > 0.7
