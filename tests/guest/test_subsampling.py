"""Subsampling, under icount, where the exact values are known."""

import pytest

from bpfstat.collectors.probes import lifecycle
from bpfstat.model.counters import RUN_SECONDS, RUNS, Method
from bpfstat.model.histogram import Histogram
from bpfstat.model.reasons import Reason
from tests.support.traffic import Traffic
from tests.support.watching import get_ns_per_run

pytestmark = pytest.mark.guests("icount")
DEFAULT_OPTIONS = {"budget": 0.01, "isolated_cpus": True, "events": "faults,migrations"}


@pytest.mark.parametrize("selected", [True, False])
def test_probe_overhead_is_subtracted_unless_raw(selected, load, watch):
    target, per_run = load("work_1000"), {}
    for raw in (False, True):
        with watch(*[target] * selected, raw=raw, **DEFAULT_OPTIONS) as engine:
            engine.wait_until_probed(*[target] * selected)
            target.run(2000)
            per_run[raw] = get_ns_per_run(engine.get_row(target).counters)
    assert per_run[False] == pytest.approx(1000, rel=0.03)
    assert per_run[True] > per_run[False] + 20


def test_a_subsampled_probe_counts_every_run_and_is_not_biased_by_a_pattern(load, watch):
    target = load("alternating")
    engine = watch(target, **DEFAULT_OPTIONS)
    engine.wait_until_probed(target)
    with Traffic(target, cpu=0) as traffic:
        engine.run_for(1.5)
        assert engine.get_row(target).coverage["time"] < 0.2
    counters = engine.get_row(target).counters
    assert counters[RUNS] == traffic.runs
    assert counters[RUN_SECONDS] == pytest.approx(traffic.runs * 6500e-9, rel=0.04)
    histogram = Histogram.from_counters(counters)
    assert histogram.count == pytest.approx(traffic.runs, rel=0.001)
    assert histogram.get_cumulative_counts(12)[-1] == pytest.approx(traffic.runs / 2, rel=0.04)

    engine.wait_until(lambda: engine.probes[target.id].share == 1, seconds=60)


def test_only_a_program_that_a_pattern_selected_is_too_hot(load, watch):
    matched, named = load("work_1000"), load("work_1600")
    engine = watch("work_*", named, **DEFAULT_OPTIONS)
    engine.wait_until_probed(matched, named)
    with Traffic(matched, cpu=0), Traffic(named, cpu=0):
        engine.wait_until(lambda: engine.get_reason(matched) is Reason.TOO_HOT)
        before = engine.get_run_count(matched)
        engine.wait_until(lambda: engine.get_run_count(matched) > before)
    assert (engine.get_row(matched).method, engine.get_row(named).method) == (
        Method.KERNEL,
        Method.PROBE,
    )


def test_without_statistics_a_program_that_was_too_hot_is_probed_again(load, watch, monkeypatch):
    monkeypatch.setattr(lifecycle, "_RETRY_SECONDS", 2)
    target = load("work_1000")
    engine = watch("work_*", budget=0.01)
    engine.wait_until_probed(target)
    assert engine.take_snapshot().unavailable == {Method.KERNEL: "isolated_cpus"}
    with Traffic(target, cpu=0):
        engine.wait_until(lambda: engine.get_reason(target) is Reason.TOO_HOT)
    engine.wait_until_probed(target)
    before = engine.get_run_count(target)
    target.run(7)
    assert engine.get_run_count(target) - before == 7
