"""CPU time from stack samples. Under icount, the exact values are known."""

import os
import random
import re
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from bpfskel import loaded
from bpfstat.model.counters import (
    CPU_SECONDS,
    RUN_SECONDS,
    RUNS,
    SAMPLES,
    CounterKey,
    CounterKind,
    Method,
)
from tests.support.chains import TracingChain
from tests.support.daemon import run_bpfstat
from tests.support.targets import Chain, pin_to_cpus
from tests.support.traffic import Traffic
from tests.support.watching import get_ns_per_run


def get_cpu_seconds(engine, target):
    return engine.get_row(target).counters.get(CPU_SECONDS, 0)


def call_getppid(count):
    for _ in range(count):
        os.getppid()


def run_until_sampled(engine, target, sample_count, run_batch, mean_batch_size):
    """Run batches of random size on CPU 0 until `target` has `sample_count` samples.

    Under icount, a plain loop is periodic to the nanosecond, and so is the
    sampling interrupt. The two can then phase-lock for as long as the period is unchanged.
    """
    rng = random.Random(1)
    with pin_to_cpus(0):
        for _ in range(500):
            for _ in range(200):
                run_batch(rng.randrange(1, 2 * mean_batch_size))
                sum(range(rng.randrange(300)))
            if engine.get_row(target).counters.get(SAMPLES, 0) >= sample_count:
                return
    raise AssertionError("too few samples")


@contextmanager
def override_sysctl(name, value):
    path = Path("/proc/sys/kernel", name)
    before = path.read_text()
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(before)


@pytest.mark.guests("icount", "arm64")
def test_each_program_of_a_chain_gets_its_own_time(guest, watch, keep):
    chain, engine = keep(Chain()), watch(sample_counters=guest == "arm64")
    run_until_sampled(engine, chain.callee, 3000, chain.entry.run, 80)
    entry, callee = (engine.get_row(item).counters for item in (chain.entry, chain.callee))
    per_run = [item[CPU_SECONDS] * 1e9 / entry[RUNS] for item in (entry, callee)]
    assert per_run == pytest.approx([2000, 6000], rel=0.1)
    if guest == "arm64":
        cycles = sum(
            item.get(CounterKey(CounterKind.SELF_EVENTS, "cycles"), 0) for item in (entry, callee)
        )
        assert cycles / entry[RUNS] == pytest.approx(8000, rel=0.1)
        # The emulator notices that instructions have overflowed only at the next exception.
        assert callee[CounterKey(CounterKind.SELF_EVENTS, "instructions")] > 0
    assert get_ns_per_run(entry) == pytest.approx(8000, rel=0.1)
    assert engine.get_row(chain.callee).attached_to == "tail_call:chain_entry"


@pytest.mark.guests("icount", "arm64")
@pytest.mark.parametrize("name", ["calls_a_subprogram", "map_heavy", "leaf_helpers"])
def test_subprograms_and_helpers_are_charged_to_their_program(name, load, watch):
    target, engine = load(name), watch()
    run_until_sampled(engine, target, 400, target.run, 50)
    counters = engine.get_row(target).counters
    assert counters[CPU_SECONDS] == pytest.approx(counters[RUN_SECONDS], rel=0.1)


@pytest.mark.guests("icount", "arm64")
def test_an_extension_is_charged_instead_of_the_program_that_it_extends(load, watch, keep):
    extended = load("calls_a_global")
    extension = load("extension", "tracers", replaces=(extended, "replaceable"))
    keep(extension.attach())
    engine = watch()
    run_until_sampled(engine, extension, 400, extended.run, 25)
    run_seconds = engine.get_row(extended).counters[RUN_SECONDS]
    assert get_cpu_seconds(engine, extension) == pytest.approx(run_seconds, rel=0.1)
    assert get_cpu_seconds(engine, extended) < run_seconds / 20
    assert RUNS not in engine.get_row(extension).counters


@pytest.mark.guests("5.10", "6.1", "newest")
def test_other_kernels_unwind_through_helpers_too(load, watch):
    target, engine = load("map_heavy"), watch()
    run_until_sampled(engine, target, 200, target.run, 50)
    counters = engine.get_row(target).counters
    # These guests run in real time, and run time includes steal time.
    assert counters[RUN_SECONDS] / 4 < counters[CPU_SECONDS] < counters[RUN_SECONDS] * 1.2


@pytest.mark.guests("icount")
@pytest.mark.parametrize("kind", ["tracepoint", "kprobe", "raw_tp", "tp_btf"])
def test_callees_behind_a_tracing_program_share_its_run_time(kind, watch, keep):
    chain, engine = keep(TracingChain(kind)), watch()
    members = chain.entry, chain.light, chain.heavy
    engine.wait_until(lambda: engine.get_row(chain.heavy).members[0].callers)
    run_until_sampled(engine, chain.heavy, 1200, call_getppid, 70)
    counters = {row.identity.id: row.counters for row in engine.get_rows()}
    seconds = np.array([counters[member.id].get(CPU_SECONDS, 0) for member in members])
    print(kind, seconds / seconds.sum())
    assert seconds.sum() == pytest.approx(counters[chain.entry.id][RUN_SECONDS])
    assert seconds[1:] / seconds[1:].sum() == pytest.approx([0.25, 0.75], abs=0.04)
    assert seconds[0] < 0.05 * seconds.sum()
    assert not engine.get_row(chain.entry).cpu_includes_callees


@pytest.mark.guests("icount")
def test_a_chain_that_runs_with_interrupts_off_keeps_its_full_run_time(watch, keep):
    chain, engine = keep(TracingChain("sched_switch")), watch()
    for _ in range(2000):
        time.sleep(0.0001)
    entry = engine.get_row(chain.entry)
    assert entry.counters[CPU_SECONDS] == pytest.approx(entry.counters[RUNS] * 8000e-9, rel=0.05)
    assert entry.cpu_includes_callees
    assert CPU_SECONDS not in engine.get_row(chain.heavy).counters


def test_a_reused_address_is_not_charged_to_the_program_that_had_it(load, watch):
    engine, old = watch(), load("work_20000")
    [(start, _)] = loaded.get_program_info(old.fd).code
    engine.collect()
    old.close()
    # The kernel frees code some time after the program. Loads at other addresses fill other gaps.
    for _ in range(100):
        time.sleep(0.1)
        new = load("work_20000")
        [(new_start, _)] = loaded.get_program_info(new.fd).code
        if abs(new_start - start) < 40000:
            break
    assert abs(new_start - start) < 40000  # Their 60,000-byte ranges overlap.
    with Traffic(new, batch=100):
        time.sleep(0.5)
    assert get_cpu_seconds(engine, new) > 0.05
    assert engine.get_row(old) is None


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("kptr_restrict", 2, "addresses_hidden"),
        ("perf_event_max_sample_rate", 250, "throttled"),
        ("perf_event_max_stack", 2, "shallow_stacks"),
    ],
)
def test_without_valid_samples_cpu_time_falls_back_to_run_time(name, value, reason, watch, keep):
    chain = keep(Chain())
    with override_sysctl(name, value), watch() as engine:
        engine.wait_until(lambda: engine.get_row(chain.callee).attached_to)
        chain.entry.run(1000)
        entry = engine.get_row(chain.entry)
        assert entry.counters[CPU_SECONDS] == entry.counters[RUN_SECONDS] > 0
        assert entry.cpu_includes_callees
        assert engine.get_row(chain.callee).counters == {}
        assert engine.take_snapshot().unavailable == {Method.SAMPLE: reason}
        assert re.search(rf"no +sample: [^:]*kernel\.{name}", run_bpfstat("doctor").stdout)


@pytest.mark.guests("icount")
def test_cpu_time_is_accurate_while_the_kernel_throttles(load, watch):
    target = load("work_20000")
    with override_sysctl("perf_event_max_sample_rate", 1000), watch() as engine:
        with Traffic(target, batch=50, pause=0.003, cpu=0):
            engine.run_for(8)
        counters = engine.get_row(target).counters
    assert counters[CPU_SECONDS] == pytest.approx(counters[RUN_SECONDS], rel=0.15)


@pytest.mark.guests("icount")
def test_samples_that_a_full_ring_lost_are_corrected_for(load, watch):
    target, engine = load("work_20000"), watch()
    with pin_to_cpus(0):
        target.run(250_000)  # Takes 5 s; a ring buffer holds 2 s of samples.
    counters = engine.get_row(target).counters
    assert counters[SAMPLES] < 4000
    assert counters[CPU_SECONDS] == pytest.approx(counters[RUN_SECONDS], rel=0.05)


@pytest.mark.guests("arm64")
def test_counters_are_sampled_only_on_request_even_on_a_mostly_idle_cpu(load, watch):
    """The kernel uses fewer cycles per second than one sampling period."""
    target, engine = load("work_20000"), watch(budget=0.01)
    assert list(engine.get_collector("sample")._streams) == ["time"]
    engine.configure(budget=0.01, sample_counters=True)
    cycles = CounterKey(CounterKind.SELF_EVENTS, "cycles")
    with Traffic(target, batch=100, pause=0.1, cpu=0):
        engine.wait_until(lambda: cycles in engine.get_row(target).counters, seconds=60)


def read_interrupt_counts():
    """Return the timer interrupts and the cross-CPU calls of each CPU so far."""
    rows = (line.split() for line in Path("/proc/interrupts").read_text().splitlines())
    counts = {row[0]: row[1 : 1 + os.cpu_count()] for row in rows}
    return np.array([counts["LOC:"], counts["CAL:"]], float)


def measure_interrupt_rates(seconds, wait):
    before, start_time = read_interrupt_counts(), time.monotonic()
    wait(seconds)
    return (read_interrupt_counts() - before) / (time.monotonic() - start_time)


@pytest.mark.guests("cpus16")
def test_an_idle_host_stays_idle(load, watch):
    load("work_0")
    baseline = measure_interrupt_rates(10, time.sleep)
    engine = watch(budget=0.01, interval=1)
    engine.run_for(3)
    timers, calls = measure_interrupt_rates(10, engine.run_for) - baseline
    print(timers.round(1), calls.round(1))
    assert (timers + calls).max() <= 25
    # Wake-ups of other tasks count as calls too, and those tasks move between CPUs.
    assert calls.mean() <= 1


@pytest.mark.guests("cpus16")
def test_counts_stay_exact_under_a_load_that_is_spread_over_cpus(load, watch, monkeypatch):
    target, engine = load("work_1000"), watch(budget=0.01, interval=1)
    # The statistics get 0.7% of a CPU. Each of eight CPUs takes half of the runs that fit in that.
    limit = 0.007 / engine.take_snapshot().run_costs[Method.KERNEL]
    monkeypatch.setattr(loaded, "enable_statistics", None)
    with ExitStack() as stack:
        batch = round(limit / 2 * 0.01)
        drivers = [
            stack.enter_context(Traffic(target, batch, period=0.01, cpu=c)) for c in range(8)
        ]
        engine.run_for(6)
    runs = sum(driver.runs for driver in drivers)
    assert runs / 6 > 3.9 * limit
    assert (engine.get_run_count(target), engine.take_snapshot().unavailable) == (runs, {})
