"""Filters that share one probe."""

import errno
import os
from pathlib import Path

import pytest

from bpfskel import loaded
from bpfstat.collectors.accumulators import get_max_counters, get_max_filters
from bpfstat.collectors.probes import pair
from bpfstat.config.filters import parse_filter
from bpfstat.model.counters import RUN_SECONDS, RUNS, CounterKey, CounterKind
from bpfstat.model.histogram import Histogram
from tests.support.targets import attach_to_event, pin_to_cpus
from tests.support.traffic import Traffic
from tests.support.watching import make_measurement_config


def parse_filters(**expressions):
    return {name: parse_filter(expression) for name, expression in expressions.items()}


def get_filter_counts(engine, target):
    """Return each filter's matched and dropped runs."""
    counters = engine.get_row(target).counters
    return {
        key.filter: (counters[key._replace(kind=CounterKind.RUNS)], dropped)
        for key, dropped in counters.items()
        if key.kind is CounterKind.DROPPED
    }


@pytest.mark.guests("5.10", "6.12", "newest", "arm64")
def test_filters_change_without_a_lost_run_and_start_from_zero(load, watch):
    target = load("work_1000")
    engine = watch(target, events="faults")
    engine.wait_until_probed(target)
    link_count = len(list(loaded.iter_ids(loaded.ObjectKind.LINK)))

    def run_with_filters(runs, **expressions):
        engine.configure(target, events="faults", filters=parse_filters(**expressions))
        target.run_on(1, runs)
        return get_filter_counts(engine, target)

    assert run_with_filters(5, every="cpu >= 0", none="cpu > 99") == {
        "every": (5, 0),
        "none": (0, 5),
    }
    counters = engine.get_row(target).counters
    assert counters[RUN_SECONDS._replace(filter="every")] == counters[RUN_SECONDS] > 0
    assert counters[RUN_SECONDS._replace(filter="none")] == 0
    assert counters[CounterKey(CounterKind.MEASURED_RUNS, "page-faults", "every")] == 5
    assert Histogram.from_counters(counters, "every") == Histogram.from_counters(counters)

    assert run_with_filters(7, every="cpu >= 0", third="cpu == 1") == {
        "every": (12, 0),
        "third": (7, 0),
    }
    assert run_with_filters(1, every="cpu == 0", none="cpu > 99") == {
        "every": (0, 1),
        "none": (0, 1),
    }
    assert run_with_filters(1) == {}
    assert engine.get_run_count(target) == 14
    assert len(list(loaded.iter_ids(loaded.ObjectKind.LINK))) == link_count


def test_a_probe_that_cannot_load_new_filters_continues_without_them(load, watch, monkeypatch):
    def run_out_of_memory(*_, **__):
        target.run(3)
        raise OSError(errno.ENOMEM, "no memory")

    target = load("work_0")
    engine = watch(target)
    engine.wait_until_probed(target)
    monkeypatch.setattr(pair, "require_spare_descriptors", run_out_of_memory)
    engine.configure(target, filters=parse_filters(every="cpu >= 0"))
    assert engine.get_row(target).unprobed == ["no_resources"]
    assert (
        engine.get_counter(target, CounterKind.OBSERVATIONS, "probe")
        == engine.get_run_count(target)
        == 3
    )


@pytest.mark.guests("5.10", "6.12")
def test_every_term_and_operator(load, watch, keep):
    target, packet_program = load("on_tracepoint", "tracers"), load("work_0")
    getppid = int(Path("/sys/kernel/tracing/events/syscalls/sys_enter_getppid/id").read_text())
    keep(attach_to_event(target, 2, getppid))
    engine = watch(target, packet_program)
    engine.wait_until_probed(target, packet_program)
    pid, comm = os.getpid(), Path("/proc/self/comm").read_text().strip()
    matching = [
        f"pid == {pid}, tid == {pid}, uid == 0, gid == 0, comm == {comm}, cgroup == /",
        f"pid != 0, pid < {pid + 1}, pid <= {pid}, pid > {pid - 1}, pid >= {pid}, cpu & 3",
        f"uid == 1 || comm != {comm}_long_end || uid == 2, cpu == 0 || cpu == 1",
        ", ".join(["uid == 0"] * 16),
    ]
    non_matching = [
        f"pid != {pid} || pid < {pid} || pid > {pid} || cpu & 2 || cgroup != /",
        f"comm == {comm[:-1]} || comm == {comm}_long_end || gid >= 1",
        "uid == 0, uid == 1",
        ", ".join(["uid == 0"] * 15 + ["cpu <= 0"]),
    ]
    expressions = {
        f"f{index}": expression for index, expression in enumerate(matching + non_matching)
    }
    engine.configure(target, packet_program, filters=parse_filters(**expressions))
    with pin_to_cpus(1):
        for _ in range(3):
            os.getppid()
    assert get_filter_counts(engine, target) == {
        name: (3, 0) if expression in matching else (0, 3)
        for name, expression in expressions.items()
    }
    assert get_filter_counts(engine, packet_program) == {}
    assert engine.get_row(packet_program).members[0].refused_filters == expressions.keys()


@pytest.mark.guests("icount")
def test_matched_and_dropped_stay_exact_under_subsampling(load, watch):
    target = load("work_1000")
    cpu_filters = parse_filters(here="cpu == 0", there="cpu == 1")
    engine = watch(target, filters=cpu_filters, budget=0.01, isolated_cpus=True)
    engine.wait_until_probed(target)
    with Traffic(target, cpu=0) as traffic:
        engine.wait_until(lambda: engine.probes[target.id].share < 0.5)
        engine.run_for(0.3)
    assert get_filter_counts(engine, target) == {
        "here": (traffic.runs, 0),
        "there": (0, traffic.runs),
    }
    counters = engine.get_row(target).counters
    assert counters[RUNS] == traffic.runs
    assert counters[RUN_SECONDS._replace(filter="here")] == pytest.approx(
        counters[RUN_SECONDS], rel=0.03
    )


@pytest.mark.guests("5.10", "6.12", "arm64", "newest")
def test_the_largest_probe_passes_the_verifier(load, watch, guest):
    """The verifier walks every comparison of every filter."""
    target = load("tiny_tracer", "tracers")
    terms = "cycles/" if guest == "arm64" else "software/config=2,"
    events = ",".join(f"{terms}name=e{index}/" for index in range(get_max_counters()))
    clauses = [
        "comm == none || cgroup == / || pid & 6",
        "uid < 5 || gid > 7",
        "tid != 0 || cpu & 1",
    ]
    expressions = [
        ", ".join([*clauses, *clauses, f"cpu <= {99 + n} || cpu == 1"]) for n in range(16)
    ]
    first, second = (
        {f"f{n}": expression for n, expression in enumerate(expressions[i::2])} for i in (0, 1)
    )
    engine = watch(target, events=events, filters=parse_filters(**first))
    engine.add(make_measurement_config(target, events=events, filters=parse_filters(**second)))
    engine.wait_until_probed(target)
    probe = engine.probes[target.id]
    assert len(probe.factory.counters) == get_max_counters()
    assert len(probe.config.slots) == 1 + get_max_filters()
    with target.attach("task_rename"):
        comm = Path("/proc/thread-self/comm")
        comm.write_text(comm.read_text().strip())
    assert get_filter_counts(engine, target) == dict.fromkeys(first, (1, 0))


@pytest.mark.guests("5.10", "6.12")
def test_a_cgroup_filter_follows_its_path_and_matches_descendants(load, watch, keep):
    service, root_procs = Path("/sys/fs/cgroup/web.service"), Path("/sys/fs/cgroup/cgroup.procs")
    target = load("on_tracepoint", "tracers")
    getppid = int(Path("/sys/kernel/tracing/events/syscalls/sys_enter_getppid/id").read_text())
    keep(attach_to_event(target, 2, getppid))
    engine = watch(target, filters=parse_filters(web="cgroup == /web.service"))
    engine.wait_until_probed(target)
    assert engine.take_snapshot().missing_cgroups == (str(service),)
    for start_count in (1, 2, 3):
        (service / "worker").mkdir(parents=True)
        engine.run_for(0.5)
        try:
            for cgroup in (service, service / "worker"):
                (cgroup / "cgroup.procs").write_text("0")
                os.getppid()
        finally:
            root_procs.write_text("0")
            (service / "worker").rmdir()
            service.rmdir()
        os.getppid()
        assert get_filter_counts(engine, target) == {"web": (2 * start_count, start_count)}
