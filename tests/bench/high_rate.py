"""The default daemon's overhead and accuracy for a program that saturates a CPU of this host."""

import os
import random
import statistics
import time
from contextlib import ExitStack

from bpfskel import loaded
from tests.support import targets
from tests.support.daemon import Daemon
from tests.support.traffic import Traffic

from .accuracy import DAEMON_SETTINGS, benchmark_chain_split
from .report import compute_mean_and_interval, compute_percent_error, print_heading, print_result

ROUND_COUNT, SECONDS = 16, 2.0


def measure_wall_ns(target, seconds):
    """Return ns per run and the run count. Wall time includes the daemon's time on this CPU."""
    started_at, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started_at) < seconds:
        target.run(20_000)
        runs += 20_000
    return elapsed * 1e9 / runs, runs


def get_overhead(scrape):
    """Return the overhead in seconds. Nearly all is on the program's CPU; the others are idle."""
    return sum(sample.value for sample in scrape.select("overhead_seconds_total"))


def benchmark_slowdown(program):
    """Alternate periods with and without the daemon, so that the host's drift cancels."""
    slowdowns, baselines, reported = [], [], []
    with targets.load(program) as target, targets.pin_to_cpus(max(os.sched_getaffinity(0))):
        before, _ = measure_wall_ns(target, SECONDS / 2)
        for _ in range(ROUND_COUNT):
            with Daemon(preexec_fn=lambda: os.sched_setaffinity(0, ALL_CPUS)) as daemon:
                daemon.scrape()
                measure_wall_ns(target, 1.5)
                first = daemon.scrape()
                monitored_ns, _ = measure_wall_ns(target, SECONDS)
                last = daemon.scrape()
            after, _ = measure_wall_ns(target, SECONDS / 2)
            baselines.append((before + after) / 2)
            slowdowns.append(compute_percent_error(monitored_ns, baselines[-1]))
            reported.append(100 * (get_overhead(last) - get_overhead(first)) / SECONDS)
            before = after
        with loaded.enable_statistics():
            always_on = compute_percent_error(measure_wall_ns(target, SECONDS)[0], before)

    baseline_ns = sum(baselines) / ROUND_COUNT
    slowdown, interval = compute_mean_and_interval(slowdowns)
    print_result(
        f"{program} ({baseline_ns:.0f} ns): slowdown",
        slowdown,
        "%",
        at_most=1,
        note=f"+-{interval:.2f} (95%)",
    )
    goal = 0.1 if baseline_ns < 300 else None
    print_result(
        "  vs. always-on kernel statistics",
        slowdown / always_on,
        "x",
        at_most=goal,
        note=f"they add {always_on:.0f}%",
    )
    print_result(
        "  bpfstat's own estimate of the slowdown", compute_mean_and_interval(reported)[0], "%"
    )


def benchmark_run_estimate(program, name, shared=False, rate=None):
    """`shared` adds a busy process on the program's CPU. `rate` fixes the runs per second."""
    cpu = max(ALL_CPUS)
    with targets.load(program) as target, Daemon() as daemon, ExitStack() as stack:
        if shared:
            stack.enter_context(targets.spawn_python("print()\nwhile True: pass", cpu=cpu))
        daemon.scrape()
        traffic = stack.enter_context(Traffic(target, period=(rate and 2000 / rate) or 0, cpu=cpu))
        time.sleep(3)
        counts = []
        for pause in (0, 15):
            time.sleep(pause)
            scrape = daemon.scrape()
            counts.append((scrape.get_value("program_runs_total", prog_id=target.id), traffic.runs))
    if absent := scrape.select("program_runs_absent", prog_id=target.id):
        print(f"  runs, {name}: absent ({absent[0].labels['reason']})")
    else:
        estimate, actual = (last - first for first, last in zip(*counts, strict=True))
        note = f"{actual / 15e6:.1f} million runs/s"
        print_result(
            f"  runs, {name}", compute_percent_error(estimate, actual), "%", within=10, note=note
        )


def benchmark_unlimited_budget():
    """With `--budget 100`, the overhead is well above the host's noise."""
    with targets.load("tiny") as target:
        baseline_ns, _ = measure_wall_ns(target, SECONDS)
        with Daemon("--budget", 100) as daemon:
            first = daemon.scrape()
            monitored_ns, runs = measure_wall_ns(target, SECONDS)
            reported = get_overhead(daemon.scrape()) - get_overhead(first)
    error = compute_percent_error(reported, (monitored_ns - baseline_ns) * runs / 1e9)
    print_result("--budget 100: reported overhead vs. slowdown", error, "%", within=30)


def benchmark_reaction_time(program):
    """Measure how long kernel statistics stay enabled after a high run rate begins."""
    delays_ms = []
    with targets.load(program) as target, Daemon() as daemon:
        for _ in range(3):
            time.sleep(0.1)  # so that the cached snapshot from before the last burst expires
            while (
                daemon.scrape().get_value("program_coverage_ratio", prog_id=target.id, event="runs")
                != 1
            ):
                time.sleep(1)
            time.sleep(random.random())
            started_at, run_counts = time.perf_counter(), None
            while run_counts != (run_counts := target.get_run_counts()):
                target.run(1000)
            delays_ms.append(1000 * (time.perf_counter() - started_at))
    print_result(
        f"{program}: maximum delay until subsampling",
        max(delays_ms),
        "ms",
        at_most=500,
        note=f"median {statistics.median(delays_ms):.0f}",
    )


ALL_CPUS = os.sched_getaffinity(0)

if __name__ == "__main__":
    print_heading("The default daemon with a saturating program (this host)")
    for name in ("tiny", "arithmetic", "map_heavy"):
        benchmark_slowdown(name)
        benchmark_reaction_time(name)
        benchmark_run_estimate(name, "dedicated CPU")
        if name != "tiny":
            benchmark_run_estimate(name, "shared CPU", shared=True)
        if name == "arithmetic":
            benchmark_run_estimate(name, "steady, shared CPU", shared=True, rate=2e6)
    benchmark_unlimited_budget()
    benchmark_chain_split(20, **DAEMON_SETTINGS)
