"""Programs without a probe under the default budget, on real hardware."""

import os
import subprocess
import sys
import time

import pytest

from bpfskel import loaded
from bpfskel.skeleton import Skeleton
from bpfstat.cli.main import build_parser
from bpfstat.cli.top.feed import Feed
from bpfstat.cli.top.local import LocalSource
from bpfstat.discover.finders import tail_calls
from bpfstat.model.costs import Part
from bpfstat.model.counters import (
    CPU_SECONDS,
    RUN_SECONDS,
    RUNS,
    SAMPLES,
    TIMED_BY_KERNEL,
    subtract_counters,
)
from bpfstat.model.rates import sum_cpu_percent
from tests.support.chains import TracingChain
from tests.support.hooks import WORKLOAD
from tests.support.targets import Chain, spawn_python
from tests.support.traffic import Traffic

pytestmark = pytest.mark.exclusive

DEFAULTS = {"budget": 0.01, "interval": 1}
LAST_CPU = max(os.sched_getaffinity(0))
SPIN_SCRIPT = "print()\nwhile True: pass"


def measure_delta(engine, target, seconds):
    before = engine.get_row(target).counters
    engine.run_for(seconds)
    return subtract_counters(before, engine.get_row(target).counters)


def test_a_high_run_rate_is_detected_between_collections_and_exact_counts_resume(load, watch):
    target, engine = load("work_1000"), watch(budget=0.01, interval=2)
    engine.run_for(0.5)
    engine.collect()
    with Traffic(target):
        engine.run_for(0.9)
        assert engine.get_row(target).coverage["runs"] < 0.5
    engine.wait_until(lambda: engine.get_row(target).coverage["runs"] == 1, seconds=60)
    before = engine.get_run_count(target)
    target.run(100)
    assert engine.get_run_count(target) - before == pytest.approx(100)


@pytest.mark.parametrize("scenario", ["alone", "sharing", "steady"])
@pytest.mark.slow
def test_runs_at_a_high_rate_are_estimated_under_any_other_cpu_load(scenario, load, watch, keep):
    target, engine = load("work_1600"), watch(**DEFAULTS)
    if scenario != "alone":
        keep(spawn_python(SPIN_SCRIPT, cpu=LAST_CPU))
    if scenario == "sharing":  # Another tool's statistics must not count as bpfstat's.
        keep(loaded.enable_statistics())
    with Traffic(target, period=0.002 * (scenario == "steady"), cpu=LAST_CPU) as traffic:
        engine.run_for(2.5)
        before, runs_before = engine.get_row(target).counters, traffic.runs
        # Accuracy depends on the sample count, which grows more slowly on a busy machine.
        engine.wait_until(
            lambda: engine.get_row(target).counters[CPU_SECONDS] > before[CPU_SECONDS] + 8,
            seconds=150,
        )
        delta, runs = (
            subtract_counters(before, engine.get_row(target).counters),
            traffic.runs - runs_before,
        )
    print(scenario, delta[RUNS] / runs)
    assert delta[RUNS] == pytest.approx(runs, rel=0.1)
    assert delta[TIMED_BY_KERNEL] < runs / 4


def test_runs_at_a_high_rate_below_resolution_are_absent_with_a_reason(load, serve):
    target, daemon = load("tiny"), serve()
    daemon.scrape()
    with Traffic(target, batch=100_000):
        scrape = daemon.wait_until(
            "program_runs_absent", prog_id=target.id, reason="below_resolution"
        )
    assert scrape.get_value("program_runs_total", prog_id=target.id) is None


def test_samples_do_not_alias_with_periodic_work(load, watch):
    """The work fills the same quarter of every 4 ms, which is the sampler's mean period."""
    target, engine = load("work_1000"), watch(budget=0.99)
    code = """if True:
        import sys, time
        sys.path[:] = sys.argv[2:]
        from bpfskel.programs import ProgramFd
        program = ProgramFd(int(sys.argv[1]))
        print()
        while True:
            if time.monotonic_ns() % 4_000_000 < 1_000_000:
                program.run(300)
    """
    with spawn_python(code, target.fd, *sys.path, pass_fds=[target.fd]):
        delta = measure_delta(engine, target, 10)
    # A timer in phase with the work would give 0 or 4. Run time excludes the timing overhead.
    assert 0.6 < delta[CPU_SECONDS] / delta[RUN_SECONDS] < 1.6


def test_a_slow_host_finds_tail_calls_though_loading_exhausts_the_rate_limit(
    watch, keep, monkeypatch
):
    def open_slowly(name):
        deadline = time.thread_time() + 1.2
        while time.thread_time() < deadline:
            pass
        return Skeleton(name)

    monkeypatch.setattr(tail_calls, "Skeleton", open_slowly)
    chain, engine = keep(Chain()), watch()
    engine.wait_until(
        lambda: engine.get_row(chain.callee).attached_to == "tail_call:chain_entry", 10
    )


def test_callees_behind_a_raw_tracepoint_share_its_run_time_under_a_plain_loop(watch, keep):
    chain, engine = keep(TracingChain("raw_tp")), watch(**DEFAULTS)
    engine.wait_until(lambda: engine.get_row(chain.heavy).members[0].callers)
    with spawn_python("import os\nprint()\nwhile True: os.getppid()"):
        engine.wait_until(
            lambda: engine.get_row(chain.heavy).counters.get(SAMPLES, 0) > 1200, seconds=150
        )
    light, heavy = (
        engine.get_row(program).counters[CPU_SECONDS] for program in (chain.light, chain.heavy)
    )
    print(light / (light + heavy))
    assert light / (light + heavy) == pytest.approx(0.25, abs=0.04)


def test_tops_total_is_the_sum_of_owners_and_of_cgroups_from_the_second_frame(load, keep):
    keep(load("raw_tp_light", "tracing_chains").attach("sys_enter"))
    workload = keep(subprocess.Popen([WORKLOAD, "getppid", "4500"], stdout=subprocess.DEVNULL))
    feed, sums = Feed(keep(LocalSource(build_parser().parse_args(["top"]), maps=False)), 1.0), []
    for _ in range(3):
        feed.wait([])
        assert feed.refresh()
        totals = feed.frame.totals
        parts = [
            share
            for owner in totals.owners
            for kind, share in owner.parts.items()
            if kind != Part.PROCESS
        ]
        by_owner = sum(part.value or 0 for part in parts)
        by_cgroup = sum(cgroup.cpu_percent.value for cgroup in totals.cgroups)
        sums.append((sum_cpu_percent(feed.frame.costs, totals).value, by_owner, by_cgroup))
    assert workload.poll() is None
    print(sums)
    for total, by_owner, by_cgroup in sums[1:]:
        assert total > 10
        assert [by_owner, by_cgroup] == pytest.approx([total] * 2, abs=1)
