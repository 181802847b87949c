import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bpfstat import cpus
from bpfstat.collectors.arithmetic import (
    compute_rate,
    scale_up,
    subtract_overhead,
    summarize_values,
)
from bpfstat.text import escape_text

COUNTS = arrays(float, (3, 2), elements=st.integers(0, 10**9))
AMOUNTS = st.floats(0, 1e15)


def make_row(*values):
    return np.array([values], float)


@given(COUNTS, COUNTS)
def test_fully_measured_sums_stay_exact(sums, runs):
    runs += 1
    assert np.array_equal(scale_up(sums, runs, runs).amounts, sums)


@given(st.integers(0, 10**6), COUNTS, COUNTS)
def test_a_constant_cost_is_recovered_from_any_measured_fraction_of_the_runs(
    cost, measured, unmeasured
):
    scaled = scale_up(cost * measured, measured, measured + unmeasured)
    assert np.allclose(scaled.amounts, cost * scaled.runs)
    has_measured_runs = measured.sum(axis=1, keepdims=True) > 0
    assert np.array_equal(scaled.runs, (measured + unmeasured) * has_measured_runs)


def test_each_cpu_is_scaled_separately():
    scaled = scale_up(make_row(100, 1000, 0), make_row(10, 1, 0), make_row(10, 100, 11))
    assert scaled.amounts.ravel().tolist() == [100, 100_000, 1100]


@given(AMOUNTS, AMOUNTS, st.floats(0, 1e4))
def test_a_net_value_is_between_zero_and_the_gross_value(gross, runs, overhead):
    assert 0 <= subtract_overhead(gross, runs, overhead) <= gross


def test_a_short_interval_is_blended_with_the_previous_rate_and_a_long_one_replaces_it():
    assert compute_rate(amount=100, seconds=0.001, previous=0) == 500
    assert compute_rate(amount=1, seconds=0.001, previous=1000) == pytest.approx(1000)
    assert compute_rate(amount=100, seconds=1, previous=9999) == 100


def test_an_outlier_does_not_change_the_summary():
    assert summarize_values([50, 51, 49, 50, 50, 51, 49, 50, 9000]) == (50, 1)


@given(st.sets(st.integers(0, 4095)))
def test_cpu_lists_are_parsed(cpu_ids):
    assert cpus.parse_list(",".join(map(str, cpu_ids)) + "\n") == cpu_ids
    assert cpus.parse_list("0,2-4,9") == {0, 2, 3, 4, 9}


@given(st.text(st.characters()))
def test_any_text_is_made_printable(text):
    assert escape_text(text).isprintable()
    assert escape_text(text).encode().decode() == escape_text(escape_text(text))


def test_interrupted_batches_do_not_inflate_the_error_of_a_calibration():
    assert summarize_values([99, 99, 100, 100, 100, 101, 400, 700, 900]) == (100, 3)
