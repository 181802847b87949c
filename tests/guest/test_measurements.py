"""Several measurements in one engine, and collectors that fail."""

import errno
import json

import pytest

from bpfstat.collectors import functions
from bpfstat.collectors.probes import collector as probes
from bpfstat.collectors.probes.views import ViewReader
from bpfstat.collectors.samples import collector as samples
from bpfstat.collectors.statistics import collector as statistics
from bpfstat.config.filters import parse_filter
from bpfstat.config.functions import Function
from bpfstat.config.scale import Scale
from bpfstat.engine import supervisor
from bpfstat.errors import UserError
from bpfstat.model.counters import RUNS, SAMPLES, CounterKey, CounterKind, Method
from bpfstat.model.histogram import Histogram
from tests.support.daemon import run_bpfstat
from tests.support.targets import build_transient_program_command
from tests.support.traffic import Traffic
from tests.support.watching import get_ns_per_run, make_measurement_config


def get_event_names(row):
    return {key.detail for key in row.counters if key.kind is CounterKind.EVENTS}


@pytest.mark.guests("icount", "5.10")
def test_measurements_share_a_probe_without_disturbing_each_other(guest, load, watch):
    target = load("work_1000")
    engine = watch(isolated_cpus=True)
    target.run_on(0, 1000)
    faults = engine.add(make_measurement_config(target, events="faults", all_programs=False))
    target.run_on(0, 2000)
    cpu_filter = {"f": parse_filter("cpu == 1")}
    config = make_measurement_config(
        target, events="migrations", filters=cpu_filter, scale=Scale(100, 100)
    )
    filtered = engine.add(config)
    target.run_on(0, 300)
    target.run_on(1, 4)
    assert engine._host.catalog.count_probes()[target.id] == 2

    rows = [engine.get_row(target, handle) for handle in (engine.handle, faults, filtered)]
    assert [row.counters[RUNS] for row in rows] == [3304, 2304, 304]
    assert [get_event_names(row) for row in rows] == [set(), {"page-faults"}, {"cpu-migrations"}]
    assert [row.counters.get(RUNS._replace(filter="f")) for row in rows] == [None, None, 4]
    assert [Histogram.from_counters(row.counters).count for row in rows] == pytest.approx(
        [0, 2304, 304]
    )
    assert [row.unprobed for row in rows] == [[], [], []]
    if guest == "icount":
        assert [get_ns_per_run(row.counters) for row in rows] == pytest.approx([1000] * 3, rel=0.1)
        modes = [
            max(histogram.counts, key=histogram.counts.get)
            for histogram in (Histogram.from_counters(row.counters) for row in rows[1:])
        ]
        assert modes[0] == 10
        assert modes[1] in (9, 10)

    engine.enable(faults, False)
    target.run(50)
    engine.remove(filtered)
    engine.enable(faults, True)
    target.run(6)
    assert [
        engine.get_row(target, measurement).counters[RUNS]
        for measurement in (engine.handle, faults)
    ] == [
        3360,
        2310,
    ]
    engine.remove(faults)
    target.run(10)
    assert (engine.get_run_count(target), engine.probes) == (3370, {})


def test_a_probe_is_replaced_under_load_without_a_gap(load, watch):
    target = load("work_20000")
    engine = watch(target, events="faults")
    with Traffic(target, batch=1, pause=0.02) as traffic:
        for _ in range(5):
            engine.remove(engine.add(make_measurement_config(target, events="migrations")))
    # A run can fall between the last reading of one probe and the first of the next.
    assert engine.get_run_count(target) == pytest.approx(traffic.runs, abs=2)


@pytest.mark.guests("6.12", "5.10")
def test_adding_and_removing_a_filter_loses_no_runs_of_another_measurement(
    load, watch, monkeypatch
):
    target, capture, runs = load("work_1000"), ViewReader.capture, []
    engine = watch(target, events="faults", filters={"mine": parse_filter("cpu >= 0")})

    def capture_and_run(reader):
        """The program runs right after each of the first captures of a change."""
        capture(reader)
        if len(runs) % 10:
            runs.append(target.run(1))

    monkeypatch.setattr(ViewReader, "capture", capture_and_run)
    probe_history = [engine.probes[target.id]]
    for text in ("cpu == 0", "cpu > 0"):
        runs.append(target.run(1))
        other = engine.add(make_measurement_config(target, filters={"theirs": parse_filter(text)}))
        probe_history.append(engine.probes[target.id])
        runs.append(target.run(1))
        engine.remove(other)
        probe_history.append(engine.probes[target.id])
    assert [probe.config.filters for probe in probe_history] == [1, 2, 1, 2, 1]
    counters = engine.get_row(target).counters
    assert counters[RUNS] == counters[RUNS._replace(filter="mine")] == len(runs) == 40


def test_a_rejected_change_has_no_effect(load, watch):
    target = load("work_0")
    engine = watch(target, events="software/config=2,name=mine/")
    with pytest.raises(UserError, match="two different events"):
        engine.add(make_measurement_config(target, events="software/config=4,name=mine/"))
    with pytest.raises(UserError, match="at most 24"):
        event_list = ",".join(f"software/config=2,name=e{index}/" for index in range(25))
        engine.configure(target, events=event_list, budget=0.5, group_by="name")
    target.run(3)
    assert (engine.get_run_count(target), get_event_names(engine.get_row(target))) == (3, {"mine"})
    assert engine.take_snapshot().budget == 1


COLLECTORS = {
    "sample": samples.SampleCollector,
    "kernel": statistics.StatisticsCollector,
    "probe": probes.ProbeCollector,
    "function": functions.FunctionCollector,
}


@pytest.mark.parametrize("failing", COLLECTORS)
def test_while_one_collector_fails_the_others_continue(failing, load, watch, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOMEM, "no memory")

    def get_progress():
        counters = [engine.get_row(target).counters for target in (counted, probed)]
        return {
            "sample": counters[0].get(SAMPLES, 0),
            "kernel": counters[0].get(RUNS, 0),
            "probe": counters[1].get(CounterKey(CounterKind.OBSERVATIONS, Method.PROBE), 0),
            "function": engine.take_snapshot().functions["bpf_test_run"].get(RUNS, 0),
        }

    def find_advancing_collectors():
        before = get_progress()
        for target in (counted, probed):
            target.run(3000)
        return {name for name, count in get_progress().items() if count > before[name]}

    monkeypatch.setattr(supervisor, "_MAX_RETRY_SECONDS", 1.0)
    counted, probed = load("work_20000"), load("work_1000")
    engine = watch(probed, functions=(Function("bpf_test_run"),))
    engine.wait_until(lambda: find_advancing_collectors() == COLLECTORS.keys())
    overhead = engine.take_snapshot().overhead
    with monkeypatch.context() as patch:
        patch.setattr(COLLECTORS[failing], "read", fail)
        engine.run_for(1.5)
        engine.wait_until(lambda: find_advancing_collectors() == COLLECTORS.keys() - {failing})
        snapshot = engine.take_snapshot()
        assert snapshot.function_errors or snapshot.unavailable == {failing: "no_resources"}
        assert all(snapshot.overhead[method] >= overhead[method] for method in overhead)
    engine.wait_until(lambda: find_advancing_collectors() == COLLECTORS.keys(), seconds=40)
    assert not engine.take_snapshot().unavailable


@pytest.mark.guests("6.12", "5.10")
def test_stat_counts_programs_that_its_command_loads_runs_and_unloads():
    command = build_transient_program_command("work_1000", pause=3)
    result = run_bpfstat(
        "stat", "-b", "work_*", "-e", "faults,runs", "-j", "--log-fd", 1, "--", *command
    )
    assert result.returncode == 0, result.stderr
    faults, runs = map(json.loads, result.stdout.splitlines())
    assert float(runs["counter-value"]) == pytest.approx(1000, abs=1)
    assert (float(faults["counter-value"]), faults["pcnt-running"] >= 89) == (0, True)


@pytest.mark.guests("jiffies")
def test_calibration_survives_a_clock_that_advances_only_at_each_tick(load, serve):
    counted, probed = load("work_20000"), load("work_1000")
    daemon = serve("-b", probed.id, "-e", "faults")
    daemon.wait_until_probed(probed)
    probed.run(100)
    with Traffic(counted, batch=20, pause=0.002):
        scrape = daemon.wait_until("program_cpu_seconds_total", prog_id=counted.id)
    assert scrape.get_value("program_runs_total", prog_id=probed.id) == 100
    assert scrape.select("method_unavailable") == []
    assert "failed" not in daemon.log
