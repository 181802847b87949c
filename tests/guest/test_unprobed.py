"""Every program's runs and labels, with no probe."""

import os
import time
from pathlib import Path

import pytest

from bpfskel import loaded
from bpfstat.model.counters import (
    CPU_SECONDS,
    RUNS,
    CounterKey,
    CounterKind,
    Method,
    subtract_counters,
)
from tests.support.targets import Chain, attach_to_event, pin_to_cpus, run_shell

STATISTICS_SYSCTL = Path("/proc/sys/kernel/bpf_stats_enabled")


def read_integer(path):
    return int(Path(path).read_text())


@pytest.fixture
def tracers(load, keep):
    """Return programs attached to getppid()'s kprobe and tracepoint, and to sched_switch."""
    kprobe, tracepoint, switch = (
        load(name, "tracers") for name in ("on_kprobe", "on_tracepoint", "on_sched_switch")
    )
    kprobe_type = read_integer("/sys/bus/event_source/devices/kprobe/type")
    getppid = read_integer("/sys/kernel/tracing/events/syscalls/sys_enter_getppid/id")
    keep(attach_to_event(kprobe, kprobe_type, 0, b"__x64_sys_getppid"))
    keep(attach_to_event(tracepoint, 2, getppid))
    keep(switch.attach())
    return kprobe, tracepoint, switch


@pytest.mark.guests("icount")
def test_programs_that_samples_miss_get_their_time_from_the_kernel(tracers, watch):
    engine = watch(isolated_cpus=True)
    for _ in range(500):
        os.getppid()
        time.sleep(0.0001)
    rows = [engine.get_row(tracer) for tracer in tracers]
    assert [row.counters[RUNS] for row in rows[:2]] == [500, 500]
    for row in rows:
        assert row.counters[CPU_SECONDS] == pytest.approx(row.counters[RUNS] * 20e-6, rel=0.03)
    assert [row.attached_to for row in rows] == [
        "kprobe:__x64_sys_getppid",
        "tracepoint:sys_enter_getppid",
        "tracepoint:sched_switch",
    ]


def test_statistics_are_held_by_descriptor_despite_external_toggling(load, watch):
    target, engine = load("work_0"), watch()
    assert read_integer(STATISTICS_SYSCTL) == 0
    for value in "10":
        STATISTICS_SYSCTL.write_text(value)
        target.run(10)
        with loaded.enable_statistics():
            target.run(10)
        engine.collect()
    target.run(10)
    assert engine.get_run_count(target) == 50


@pytest.mark.guests("5.10", "6.1", "6.12")
def test_misses_are_absent_where_the_kernel_does_not_count_them(guest, load, watch):
    tracer, engine = load("on_kprobe", "tracers"), watch()
    assert engine.get_counter(tracer, CounterKind.RECURSION_MISSES) == (
        0 if guest == "6.12" else None
    )


def test_recursion_misses_are_exported(load, watch, keep):
    tracer = load("recurses", "tracers")
    engine = watch()
    assert engine.get_counter(tracer, CounterKind.RECURSION_MISSES) == 0
    with tracer.attach():
        load("map_heavy").run(5)
    assert engine.get_counter(tracer, CounterKind.RECURSION_MISSES) >= 100


@pytest.mark.guests("icount")
def test_isolated_cpus_are_skipped_and_the_gap_is_reported(load, watch):
    target = load("work_20000")
    engine = watch(target, events="faults", budget=0.01)
    unselected = load("work_1000")
    engine.wait_until_probed(target)
    for cpu in (0, 1):
        target.run_on(cpu, 100)
    with pin_to_cpus(1):
        unselected.run(100_000)
    row = engine.get_row(target)
    assert (row.counters[RUNS], row.coverage["page-faults"]) == (200, 0.5)
    assert engine.get_row(unselected).counters == {}
    assert unselected.get_run_counts() == (0, 0, 0)
    snapshot = engine.take_snapshot()
    assert (snapshot.skipped_cpus, snapshot.unavailable) == (1, {Method.KERNEL: "isolated_cpus"})


@pytest.mark.guests("5.10", "6.12")
def test_attach_points_and_owners(guest, load, watch, keep):
    programs = xdp, tc, cgroup = load("xdp_guard"), load("work_0"), load("cgroup_egress")
    for program, name in zip(programs, "xtc", strict=True):
        program.pin(f"/sys/fs/bpf/{name}")
    run_shell(
        "ip link add d0 type dummy && ip link set d0 xdpgeneric pinned /sys/fs/bpf/x && "
        "tc qdisc add dev d0 clsact && tc filter add dev d0 egress bpf da pinned /sys/fs/bpf/t && "
        "mkdir /sys/fs/cgroup/g && bpftool cgroup attach /sys/fs/cgroup/g egress id "
        f"{cgroup.id}"
    )
    expected = {xdp: "xdp:d0", tc: "tc:d0:egress", cgroup: "cgroup:/g"}
    if guest == "6.12":
        tcx, fentry = load("work_1000"), load("on_fentry", "tracers")
        keep(tcx.attach_to_device("d0", attach_type=46))
        keep(fentry.attach())
        run_shell("ip link add nk type netkit")
        keep(tcx.attach_to_device("nk", attach_type=54))
        expected |= {tcx: "netkit:nk,tcx:d0:ingress", fentry: "function:__task_pid_nr_ns"}
    try:
        tc.close()
        engine = watch()
        engine.wait_until(lambda: {p: engine.get_row(p).attached_to for p in expected} == expected)
        engine.wait_until(lambda: engine.get_row(tc).owner and engine.get_row(xdp).owner)
        assert engine.get_row(tc).owner == "/sys/fs/bpf/t"
        assert engine.get_row(xdp).owner == Path("/proc/self/comm").read_text().strip()
    finally:
        run_shell("ip link del d0; ip link del nk; rmdir /sys/fs/cgroup/g; rm /sys/fs/bpf/[xtc]")


@pytest.mark.slow
def test_a_cilium_like_host_has_few_series_that_are_monotonic(watch):
    engine = watch(group_by="name")
    pins, runs, before = Path("/sys/fs/bpf/clones"), 0, {}
    pins.mkdir()
    try:
        for _ in range(3):
            clones = [Chain() for _ in range(100)]
            for index, clone in enumerate(clones):
                (pins / str(index)).unlink(missing_ok=True)
                clone.entry.pin(pins / str(index))
            probed = [clone.entry for clone in clones[:10]]
            engine.configure(*probed, events="faults", group_by="name")
            engine.wait_until_probed(*probed)
            for clone in clones:
                clone.entry.run(10)
            runs += 1000
            row = engine.get_row("chain_entry")
            for clone in clones:
                clone.close()
            assert {row.identity.name for row in engine.get_rows()} == {
                "chain_entry",
                "chain_callee",
            }
            assert min(subtract_counters(before, row.counters).values()) >= 0
            before = row.counters
            # A ratio divides by the runs of the probed clones, not by those of all.
            assert (before[RUNS], before[CounterKey(CounterKind.EVENT_RUNS, "page-faults")]) == (
                runs,
                runs / 10,
            )
    finally:
        run_shell(f"rm -r {pins}")
    engine.wait_until(lambda: not any(row.loaded for row in engine.get_rows()), seconds=60)
