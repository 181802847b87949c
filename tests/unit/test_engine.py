"""Whole scenarios in the real engine, on a simulated host."""

import random

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from bpfstat.cli.stat.report import NOT_COUNTED, Period, Reporter
from bpfstat.collectors.base import Collector, CollectorStatus, ProgramCounters
from bpfstat.config.events import parse_events
from bpfstat.config.selectors import Selector
from bpfstat.exporter.prometheus import SnapshotCollector
from bpfstat.ipc.wire import SNAPSHOTS
from bpfstat.model.costs import INTERRUPTS, UNKNOWN, Part
from bpfstat.model.counters import CPU_SECONDS, LINK_MISSES, RUNS, Method
from bpfstat.model.interval import get_increase, get_uncounted_reason
from bpfstat.model.metrics import Metric, Series
from bpfstat.model.rates import Rates
from bpfstat.pipeline.classify import SampleClassifier
from tests.support.daemon import Scrape
from tests.support.simulation import (
    FakeSampler,
    FakeStatistics,
    SimulatedHost,
    Workload,
    run_engine,
)
from tests.support.watching import make_measurement_config


def scrape_snapshot(snapshot):
    registry = CollectorRegistry()
    registry.register(SnapshotCollector(lambda: snapshot))
    return Scrape(generate_latest(registry).decode())


def get_totals(snapshot):
    """Return every counter of `snapshot`, by view and series."""
    rows = {(row.identity, key): n for row in snapshot.rows for key, n in row.totals.items()}
    costs = snapshot.costs
    return {"rows": rows, "hooks": costs.hooks, "owners": costs.owners, "cgroups": costs.cgroups}


def draw_workload(chance):
    rate = chance.choice([0, 50, 20_000, 20_000, 400_000, 3_000_000])
    run_ns = min(chance.choice([20, 300, 5000]), 3e8 / max(rate, 1))
    visible_share = chance.choice([1, 1, 0.5, 0])
    return Workload(rate, run_ns, chance.choice([0, 40]), chance.randrange(4), visible_share)


def apply_random_event(chance, host, engine, handle, group_by):
    def load_program(name, entry_id=None):
        kind = host.programs[entry_id].type if entry_id else chance.choice(["xdp", "kprobe"])
        host.load_program(
            kind, draw_workload(chance), chance.choice(["a", "b", ""]), name, entry_id
        )

    program_id = chance.choice([*host.programs] or [None])
    event = chance.choice(
        [
            "load",
            "load",
            "callee",
            "unload",
            "reload",
            "rate",
            "owner",
            "stall",
            "fail",
            "recover",
            "select",
        ]
    )
    if event == "load" or not program_id:
        load_program(chance.choice("pqr"))
    elif event == "callee":
        load_program("callee", program_id)
    elif event in ("unload", "reload"):
        name = host.programs[program_id].name
        host.unload_program(program_id)
        if event == "reload":
            load_program(name)
    elif event == "rate":
        host.workloads[program_id] = draw_workload(chance)
    elif event == "owner":
        host.attachments.owners[program_id] = chance.choice("ab")
        host.attachments.revision += 1
    elif event == "stall":
        host.clock.time += 8
    elif event == "fail":
        host.failing_collectors.add(chance.choice([*Method]))
    elif event == "recover":
        host.failing_collectors.clear()
    else:
        engine.change(
            handle, make_measurement_config(chance.choice("pqr"), group_by=group_by, retention=1e9)
        )


@pytest.mark.parametrize("seed", range(25))
def test_no_counter_falls_and_all_views_of_cpu_time_are_equal(seed):
    chance, host, group_by = random.Random(seed), SimulatedHost(seed), ("id", "name")[seed % 2]
    host.load_program("kprobe", Workload(20_000))
    engine, compared_seconds = host.create_engine(), 0.0
    handle = engine.add(make_measurement_config(group_by=group_by, retention=1e9))
    earlier, highest = engine.take_snapshot(handle), {}
    for _ in range(40):
        run_engine(engine, host, chance.choice([0.01, 0.3, 1.5]))
        later = engine.take_snapshot(handle)
        before, after = get_totals(earlier), get_totals(later)
        for view, totals in after.items():
            for series, total in totals.items():
                assert total >= highest.get((view, series), 0), (view, series)
                highest[view, series] = total

        # While the sampler is down, the views of hooks and cgroups are absent.
        if not (earlier.costs.cgroups_absent or later.costs.cgroups_absent):
            sums = {
                view: sum(
                    total - before[view].get(series, 0)
                    for series, total in totals.items()
                    if view != "rows" or series[1] == CPU_SECONDS
                )
                for view, totals in after.items()
            }
            expected = pytest.approx(sums["rows"] + sums["hooks"], abs=1e-6)
            assert (sums["owners"], sums["cgroups"]) == (expected, expected)
            compared_seconds += sums["owners"]
        earlier = later
        apply_random_event(chance, host, engine, handle, group_by)
    assert compared_seconds > 0


@pytest.mark.parametrize(
    ("program_type", "workload", "selector", "runs_verdict", "cpu_verdict"),
    [
        ("kprobe", Workload(1000), "none", "exact", "exact"),
        ("kprobe", Workload(1000), "p", "exact", "exact"),
        ("kprobe", Workload(200_000, visible_share=0), "none", "estimated", "estimated"),
        ("xdp", Workload(2_000_000, 300), "none", "estimated", None),
        ("xdp", Workload(20_000_000, 20), "none", "absent", "estimated"),
        ("kprobe", Workload(2_000_000, 300, visible_share=0), "none", "absent", "absent"),
    ],
)
def test_stat_top_and_metrics_agree_on_one_interval(
    program_type, workload, selector, runs_verdict, cpu_verdict
):
    host = SimulatedHost()
    program_id, engine = host.load_program(program_type, workload), host.create_engine()
    handle, snapshots, rates = engine.add(make_measurement_config(selector)), [], Rates()
    for _ in range(2):
        run_engine(engine, host, 2)
        snapshots.append(engine.take_snapshot(handle))
        [top], _ = rates.update(snapshots[-1])
    [earlier], [later] = (snapshot.rows for snapshot in snapshots)
    period = Period({program_id: get_increase(earlier, later, 2, 0)}, 2)
    reporter = Reporter([event for (event,) in parse_events(["runs,task-clock"])])
    runs_line, clock_line = reporter.build_lines([period], {program_id: later.members[0]}, {})
    scrapes = [scrape_snapshot(snapshot) for snapshot in snapshots]

    def describe_value(value, is_estimate):
        verdict = "estimated" if is_estimate else "exact"
        return ("absent", None) if value is None else (verdict, pytest.approx(value))

    def describe_metric(name):
        first, second = (scrape.get_value(name) for scrape in scrapes)
        coverage = scrapes[1].get_value("program_coverage_ratio", event="runs") or 0
        return describe_value(second and second - first, coverage < 1)

    def describe_line(line, scale):
        value = None if line.value == NOT_COUNTED else line.value * scale
        is_scaled = runs_line.counted.share < 1  # stat marks a count in windows on this line.
        return describe_value(value, line.counted.share < 1 or is_scaled)

    def describe_rate(rate, scale):
        return describe_value(rate.value and rate.value * scale, rate.estimated)

    runs = describe_line(runs_line, 1)
    assert runs == describe_rate(top.runs_per_second, 2) == describe_metric("program_runs_total")
    assert runs[0] == runs_verdict
    if runs_verdict != "absent":
        assert runs_line.value == pytest.approx(2 * workload.runs_per_second, rel=0.01)
        assert clock_line.cost.amount == pytest.approx(top.ns_per_run.value)
    if cpu_verdict:  # For a sampled program with runs, stat shows run time instead.
        cpu = describe_line(clock_line, 1e-3)
        assert cpu == describe_rate(top.cpu_percent, 2 / 100)
        assert cpu == describe_metric("program_cpu_seconds_total")
        assert cpu[0] == cpu_verdict


def test_runs_are_absent_from_an_interval_with_an_uncounted_burst():
    host = SimulatedHost()
    program_id, engine = host.load_program("xdp", Workload(10, 20)), host.create_engine()
    handle, rows = engine.add(make_measurement_config()), []
    for runs_per_second in (10, 20_000_000, 10):
        host.workloads[program_id] = Workload(runs_per_second, 20)
        run_engine(engine, host, 2)
        rows += engine.take_snapshot(handle).rows
    increase = get_increase(rows[0], rows[2], 4, 0)
    assert RUNS in rows[0].counters.keys() & rows[2].counters.keys() - increase.keys()
    assert get_uncounted_reason(increase) == "below_resolution"


def test_time_that_no_sample_saw_has_an_unknown_cgroup():
    host = SimulatedHost()
    host.load_program("kprobe", Workload(10_000, 20_000, visible_share=0.25), "tracer")
    host.load_program("kprobe", Workload(1000, 5000, cgroup_id=2), "quiet")
    host.load_program("xdp", Workload(10_000, 9000, 1000, cgroup_id=0), "firewall")
    engine = host.create_engine()
    handle = engine.add(make_measurement_config())
    run_engine(engine, host, 100)
    costs = engine.take_snapshot(handle).costs
    assert costs.owners["tracer", Part.PROGRAMS] == pytest.approx(20)
    assert costs.cgroups[UNKNOWN, "tracer"] == pytest.approx(15, rel=0.01)
    assert costs.cgroups[INTERRUPTS, "firewall"] == pytest.approx(10, rel=0.01)
    # This program gets about one sample a second, and samples see all of it.
    assert costs.cgroups["service-2", "quiet"] == pytest.approx(0.5, rel=0.1)


def test_sampled_time_does_not_depend_on_other_measurements():
    def measure_cpu_seconds(has_other_measurement):
        host = SimulatedHost()
        host.load_program("xdp", Workload(10_000, 9000))
        engine = host.create_engine()
        handle = engine.add(make_measurement_config(labels=False))
        if has_other_measurement:
            engine.add(make_measurement_config())
        run_engine(engine, host, 10)
        return engine.take_snapshot(handle).rows[0].counters[CPU_SECONDS]

    assert measure_cpu_seconds(False) == pytest.approx(measure_cpu_seconds(True), abs=0.005)


def test_a_change_of_labels_reselects_only_the_programs_whose_owner_changed(monkeypatch):
    host, matched_ids, matches = SimulatedHost(), [], Selector.matches
    program_ids = [host.load_program("xdp", Workload(0)) for _ in range(20)]
    engine = host.create_engine()
    handle = engine.add(make_measurement_config("owner:new*", all_programs=False))

    def record_match(selector, program, *arguments):
        matched_ids.append(program.id)
        return matches(selector, program, *arguments)

    monkeypatch.setattr(Selector, "matches", record_match)
    host.attachments.owners[program_ids[3]] = "newcomer"
    host.attachments.revision += 1
    engine.collect()
    assert matched_ids == [row.identity.id for row in engine.take_snapshot(handle).rows] == [4]


def test_after_a_bug_in_classification_cpu_time_comes_from_run_time(monkeypatch):
    monkeypatch.setattr(SampleClassifier, "classify_samples", None)
    host = SimulatedHost()
    host.load_program("xdp", Workload(1000))
    engine = host.create_engine()
    handle = engine.add(make_measurement_config())
    run_engine(engine, host, 10)
    scrape = scrape_snapshot(engine.take_snapshot(handle))
    assert scrape.get_value("method_unavailable", method="sample", reason="failed") == 1
    assert scrape.get_value("internal_errors_total", component="classification") > 0
    assert scrape.get_value("program_cpu_seconds_total") == pytest.approx(0.01)


class ToyCollector(Collector):
    """All that a new collector needs, besides its entry in the list of collectors."""

    name = "toy"
    METRIC = Metric("bpfstat_toy_readings_total", "counter", ("kind",), "Readings of the toy.")
    reading_count = 0

    def read(self, required):
        self.reading_count += 1
        return ProgramCounters({1: {LINK_MISSES: 2}})

    def get_status(self):
        return CollectorStatus(series=[Series(self.METRIC, self.reading_count, ("all",))])


def test_a_new_collector_needs_one_class_and_one_registration():
    host = SimulatedHost()
    host.load_program("xdp", Workload(1000))
    engine = host.create_engine([FakeSampler, FakeStatistics, ToyCollector])
    handle = engine.add(make_measurement_config())
    for _ in range(3):
        engine.collect()
    scrape = scrape_snapshot(SNAPSHOTS.decode(SNAPSHOTS.encode(engine.take_snapshot(handle))))
    assert scrape.get_value("toy_readings_total", kind="all") == 4
    assert scrape.get_value("program_link_misses_total") == 6
    assert scrape.get_value("internal_errors_total", component="toy") == 0
