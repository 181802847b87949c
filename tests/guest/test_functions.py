"""Timing kernel functions."""

import os
import threading
import time

import pytest

from bpfskel import loaded
from bpfskel.loaded import ObjectKind
from bpfskel.programs import ProgramFd
from bpfstat.config.filters import parse_filter
from bpfstat.config.functions import Function
from bpfstat.config.scale import NANOSECONDS
from bpfstat.model.counters import RECURSION_MISSES, RUNS, CounterKey, CounterKind
from bpfstat.model.histogram import Histogram

KPROBE_AND_FEXIT_GUESTS = pytest.mark.guests("6.12", "newest")


class FunctionTimer:
    def __init__(self, engine, name):
        self.engine, self.name = engine, name

    @property
    def totals(self):
        return self.engine.take_snapshot().functions[self.name]

    @property
    def by_fexit(self):
        return any(program.name == "bpfstat_call" for program in self.engine.programs.values())


@pytest.fixture
def start_timer(watch):
    def start(name, pids=(), filter=None, **options):
        function_options = {
            "functions": (Function(name),),
            "pids": tuple(pids),
            "function_filter": filter,
        }
        function_timer = FunctionTimer(
            watch(all_programs=False, **function_options, **options), name
        )
        function_timer.engine.collect()
        return function_timer

    return start


def collect_histogram(function_timer):
    function_timer.engine.collect()
    return Histogram.from_counters(function_timer.totals)


@pytest.mark.guests("all")
def test_calls_are_counted_and_fexit_is_used_only_where_it_is_safe(guest, start_timer):
    function_timer = start_timer("hrtimer_nanosleep", pids=[os.getpid()])
    for _ in range(20):
        time.sleep(0.005)
    histogram = collect_histogram(function_timer)
    assert function_timer.by_fexit == (guest == "newest")
    assert function_timer.totals[RUNS] == histogram.count == 20
    assert 4e6 < histogram.get_quantile(0.5, NANOSECONDS) < 40e6


@KPROBE_AND_FEXIT_GUESTS
def test_a_call_may_sleep_on_one_cpu_and_return_on_another(start_timer):
    function_timer = start_timer(
        "hrtimer_nanosleep", pids=[os.getpid()], filter=parse_filter(f"tid != {os.getpid()}")
    )

    def sleep(seconds):
        os.sched_setaffinity(0, {0})
        time.sleep(seconds)

    sleepers = [threading.Thread(target=sleep, args=[2 + n / 5]) for n in range(5)]
    for sleeper in sleepers:
        sleeper.start()
    time.sleep(0.1)
    for sleeper in sleepers:
        os.sched_setaffinity(sleeper.native_id, {1})
    for sleeper in sleepers:
        sleeper.join()
    histogram = collect_histogram(function_timer)
    # The kernel skips a call that finds the timing program preempted on its CPU.
    assert (
        histogram.count
        + function_timer.totals[CounterKey(CounterKind.DROPPED)]
        + function_timer.totals[RECURSION_MISSES]
        == 6
    )
    assert 0 < histogram.count <= 5
    assert NANOSECONDS.get_edge(min(histogram.counts)) >= 2**31


@KPROBE_AND_FEXIT_GUESTS
def test_the_idle_tasks_of_several_cpus_are_distinguished(start_timer):
    function_timer = start_timer("tick_nohz_idle_enter", filter=parse_filter("pid == 0"))
    start_time = time.monotonic()
    for _ in range(50):
        time.sleep(0.004)
    histogram = collect_histogram(function_timer)
    assert histogram.count == pytest.approx(function_timer.totals[RUNS], abs=4)
    assert histogram.count > 20
    assert histogram.seconds < time.monotonic() - start_time


def test_threads_that_exit_in_the_call_record_no_duration(start_timer):
    function_timer = start_timer("do_exit")
    for _ in range(20):
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()
    time.sleep(0.1)
    assert collect_histogram(function_timer).count == 0
    assert function_timer.totals[RUNS] >= 20


@pytest.mark.guests("newest")
def test_a_failed_second_attach_undoes_the_first(start_timer, keep, monkeypatch):
    attach, attempts = ProgramFd.attach, []

    def fail_second(program):
        attempts.append(program)
        if len(attempts) == 2:
            raise OSError("refused")
        return attach(program)

    monkeypatch.setattr(ProgramFd, "attach", fail_second)
    function_timer = start_timer("hrtimer_nanosleep")
    assert not function_timer.by_fexit
    links = (
        loaded.open_by_id(ObjectKind.LINK, link_id) for link_id in loaded.iter_ids(ObjectKind.LINK)
    )
    assert "tracing" not in {loaded.read_fdinfo(keep(link).fd)["link_type"] for link in links}


def test_an_unknown_function_is_a_nonfatal_error(watch):
    engine = watch(functions=(Function("no_such_function"), Function("hrtimer_nanosleep")))
    assert "no such function" in engine.take_snapshot().function_errors["no_such_function"]
    time.sleep(0.001)
    engine.collect()
    functions = engine.take_snapshot().functions
    assert functions["no_such_function"] == {}
    assert Histogram.from_counters(functions["hrtimer_nanosleep"]).count >= 1
    engine.configure()
    assert engine.take_snapshot().functions == {}
