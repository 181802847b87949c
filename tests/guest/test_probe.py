"""What a probe counts."""

import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from bpfstat import cpus
from bpfstat.config.scale import Scale
from bpfstat.config.settings import Rule
from bpfstat.model.counters import RUN_SECONDS, RUNS, CounterKey, CounterKind, subtract_counters
from bpfstat.model.histogram import Histogram
from tests.support.targets import pin_to_cpus, run_shell, set_online, spawn_python
from tests.support.traffic import Traffic
from tests.support.watching import get_events_per_run, get_ns_per_run, make_measurement_config

SOFTWARE_EVENTS = "cs,migrations,faults,minor-faults,major-faults,alignment-faults,emulation-faults"
SO_ATTACH_BPF = 50


def get_discard_counts(counters):
    return {key.detail: n for key, n in counters.items() if key.kind is CounterKind.DISCARDED and n}


@pytest.mark.guests("all")
def test_n_runs_give_n_across_cpus_with_one_pair_for_all_events(load, watch):
    target = load("work_1000")
    engine = watch(target, events=f"cpu-clock,task-clock,cycles,{SOFTWARE_EVENTS}")
    engine.wait_until_probed(target)
    for cpu in cpus.get_online_cpus():
        target.run_on(cpu, 1000 + cpu)
    total = sum(1000 + cpu for cpu in cpus.get_online_cpus())

    row = engine.get_row(target)
    assert row.counters[RUNS] == total
    assert row.counters[RUN_SECONDS] > 0
    assert Histogram.from_counters(row.counters).count == pytest.approx(total)
    # These counters have been 0 since they were opened, which is a valid reading.
    assert row.counters[CounterKey(CounterKind.EVENTS, "alignment-faults")] == 0
    assert row.counters[CounterKey(CounterKind.MEASURED_RUNS, "alignment-faults")] == total
    assert row.coverage["alignment-faults"] == 1
    assert engine._host.catalog.count_probes()[target.id] == 2


def test_programs_share_their_perf_events(load, watch):
    def count_perf_events():
        links = [
            path.readlink().name for path in Path("/proc/self/fd").iterdir() if path.is_symlink()
        ]
        return links.count("anon_inode:[perf_event]")

    first = load("work_0")
    engine = watch("work_0", events=SOFTWARE_EVENTS)
    engine.wait_until_probed(first)
    initial_count = count_perf_events()
    engine.wait_until_probed(load("work_0"), load("work_0"))
    assert count_perf_events() == initial_count >= 6 * len(cpus.get_online_cpus())


def test_an_event_that_the_host_lacks_is_absent(load, watch):
    target = load("work_0")
    engine = watch(target, events="{cycles,faults},L1-dcache-load-misses")
    engine.wait_until_probed(target)
    target.run(10)
    counted = {
        key.detail for key in engine.get_row(target).counters if key.kind is CounterKind.EVENTS
    }
    assert counted == {"page-faults"}
    supported = engine.take_snapshot().supported
    assert [supported[name] for name in ("cycles", "L1-dcache-load-misses", "page-faults")] == [
        0,
        0,
        1,
    ]


@pytest.mark.guests("5.10", "6.12", "newest")
def test_a_nested_run_is_counted_and_the_outer_reading_discarded(load, watch, keep):
    target = load("nests")
    target.pin("/sys/fs/bpf/nests")
    run_shell(
        "ip link add d0 type dummy && echo 1 > /proc/sys/net/ipv6/conf/d0/disable_ipv6 && "
        "ip link set d0 up && tc qdisc add dev d0 clsact && "
        "tc filter add dev d0 egress bpf da pinned /sys/fs/bpf/nests && rm /sys/fs/bpf/nests"
    )
    try:
        engine = watch(target, events="faults")
        engine.wait_until_probed(target)
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1)
            for _ in range(100):
                sender.sendto(bytes(64), ("d0", 0x88B5))
        row = engine.get_row(target)
    finally:
        run_shell("ip link del d0")
    assert row.counters[RUNS] == 200
    assert get_discard_counts(row.counters) == {"nested": 100}
    assert row.coverage["time"] == 0.5


@pytest.mark.guests("icount")
def test_a_preempted_run_is_not_charged_for_the_other_task(load, watch, keep):
    target = load("slow_filter")
    engine = watch(target, events="cs")
    engine.wait_until_probed(target)
    sender, receiver = map(keep, socket.socketpair(type=socket.SOCK_DGRAM))
    run_shell("echo 1000000 > /proc/sys/net/core/optmem_max")
    receiver.setsockopt(socket.SOL_SOCKET, SO_ATTACH_BPF, target.fd)
    preempting_script = """if True:
        import os, time
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        print()
        while True:
            time.sleep(0.001)
            end = time.monotonic() + 0.001
            while time.monotonic() < end: pass
    """
    run_shell("mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug")
    run_shell("echo full > /sys/kernel/debug/sched/preempt")
    try:
        with spawn_python(preempting_script, cpu=0), pin_to_cpus(0):
            for _ in range(2000):
                sender.send(b"x")
    finally:
        run_shell("echo voluntary > /sys/kernel/debug/sched/preempt")

    counters = engine.get_row(target).counters
    assert counters[RUNS] == 2000
    assert get_discard_counts(counters)["preempted"] > 20
    assert (
        counters[CounterKey(CounterKind.EVENTS, "context-switches")]
        >= get_discard_counts(counters)["preempted"]
    )
    assert get_ns_per_run(counters) == pytest.approx(30000, rel=0.1)


@pytest.mark.guests("5.10", "6.12", "newest")
def test_attaching_under_load_pairs_no_exit_with_a_missing_entry(load, watch):
    target = load("work_20000")
    with Traffic(target, batch=200) as traffic:
        engine = watch(target)
        engine.wait_until_probed(target)
        engine.run_for(0.5)
    counters = engine.get_row(target).counters
    assert 0 < counters[RUNS] <= traffic.runs
    # An exit without an entry would read as the time since boot.
    assert (
        Scale().get_edge(max(Histogram.from_counters(counters).counts)) < 2 * traffic.seconds * 1e9
    )


@pytest.mark.guests("6.12")
def test_cpus_may_be_sparse_and_go_online_or_offline_between_intervals(load, watch):
    target = load("work_0")
    engine = watch(target, events="faults")
    engine.wait_until_probed(target)
    assert cpus.get_online_cpus() == {0, 1, 2}
    assert cpus.get_slot_count() == 4

    def measure_coverage_on(cpu):
        before = engine.get_row(target).counters
        target.run_on(cpu, 100)
        row = engine.get_row(target)
        assert subtract_counters(before, row.counters)[RUNS] == 100
        return row.coverage["page-faults"]

    try:
        set_online(1, False)
        set_online(3, True)
        assert measure_coverage_on(3) == 1

        engine.collect()
        set_online(2, False)
        set_online(2, True)
        target.run_on(2, 100)
        target.run_on(0, 100)
        # CPU 2's old events stopped counting, so their readings must not count as measured.
        assert engine.get_row(target).coverage == {"runs": 1, "time": 1, "page-faults": 0.5}
        assert measure_coverage_on(2) == 1
    finally:
        set_online(1, True)
        set_online(3, False)
        os.sched_setaffinity(0, range(4))


def measure_min_cost(engine, target):
    """Return instructions and nanoseconds per run, from the batch least affected by interrupts."""
    batches = []
    for runs in range(1, 8):  # Equal batch sizes could synchronize with interrupts.
        before = engine.get_row(target).counters
        target.run(runs)
        delta = subtract_counters(before, engine.get_row(target).counters)
        batches.append((get_events_per_run(delta, "instructions"), get_ns_per_run(delta)))
    return min(batches)


@pytest.mark.guests("arm64")
def test_instructions_are_the_programs_own(load, watch):
    targets = load("tiny"), load("work_0"), load("work_1000")
    counts = {}
    for raw in (False, True):
        with watch(*targets, events="{cycles,instructions}", raw=raw) as engine:
            engine.wait_until_probed(*targets)
            counts[raw] = [measure_min_cost(engine, target)[0] for target in targets]
    print(counts)
    for _, short, long in counts.values():
        assert long - short == pytest.approx(1000, abs=10)
    assert counts[False] == pytest.approx([0, 1, 1001], abs=10)
    assert counts[True][0] > 200


@pytest.mark.guests("arm64")
def test_the_probe_on_an_extension_is_excluded_from_its_callers_counters(load, watch, keep):
    extended = load("calls_a_global")
    extension = load("extension", "tracers", replaces=(extended, "replaceable"))
    keep(extension.attach())
    engine = watch(extended, extension, events="{cycles,instructions}")
    engine.wait_until_probed(extended, extension)
    engine.wait_until(lambda: engine.get_row(extension).members[0].callers)
    assert measure_min_cost(engine, extended) == pytest.approx((20000, 20000), abs=150)


@pytest.mark.guests("arm64")
def test_twelve_multiplexed_events_are_scaled(load, watch):
    target = load("work_20000")
    names = [f"c{index}" for index in range(12)]
    engine = watch(target, events=",".join(f"cycles/name={name}/" for name in names))
    engine.wait_until_probed(target)
    target.run(8000)
    row = engine.get_row(target)
    print(row.coverage, [get_events_per_run(row.counters, name) for name in names])
    for name in names:
        assert 0.1 < row.coverage[name] < 0.9
        assert row.counters[CounterKey(CounterKind.EVENTS, name)] == pytest.approx(
            8000 * 20000, rel=0.1
        )


@pytest.mark.guests("6.12.122")
def test_the_kernel_without_read_value_gets_times_from_the_descriptors(load, watch):
    target = load("work_0")
    # This guest has no PMU, so a software event simulates one that can multiplex.
    config = make_measurement_config(target, events="faults")
    [(event,)] = config.rules[0].events
    rule = Rule(config.rules[0].selectors, ((event._replace(multiplexes=True),),))
    engine = watch()
    engine.change(engine.handle, replace(config, rules=(rule,)))
    engine.wait_until_probed(target)
    target.run(100)
    assert engine.probes[target.id].factory.timers == {}
    assert engine.get_counter(target, CounterKind.MEASURED_RUNS, "page-faults") == 100
