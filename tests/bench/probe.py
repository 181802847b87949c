"""A probe's overhead per run, compared with `perf stat -b`."""

from bpfstat.config.filters import parse_filter
from tests.support import targets
from tests.support.watching import Watch

from .report import print_heading, print_result
from .timing import measure_external_ns, measure_saturated_ns, run_perf_stat

FOUR_EVENTS = "cpu-clock,context-switches,cpu-migrations,page-faults"
# context-switches adds no overhead, since the preemption guard reads it anyway.
FOUR_COUNTER_EVENTS = "cpu-clock,minor-faults,cpu-migrations,page-faults"


def measure_perf_overhead(target, events):
    baseline_ns = measure_external_ns(target)
    with run_perf_stat(target, events):
        return measure_external_ns(target) - baseline_ns


def measure_stat_overhead(target, events, **options):
    """Return the ns added per run when every run is measured, as in `bpfstat stat`."""
    baseline_ns = measure_external_ns(target)
    with Watch(target, events=events, all_programs=False, **options) as engine:
        overhead_ns = measure_external_ns(target) - baseline_ns
        assert engine.get_row(target).coverage["time"] > 0.999
    return overhead_ns


def measure_daemon_overhead(target, events):
    """Return the ns added per run with kernel statistics, sampling and the default budget."""
    baseline_ns = measure_external_ns(target)
    with Watch(target, events=events, budget=0.01, interval=1) as engine:
        engine.wait_until_probed(target)
        measure_saturated_ns(engine, target, 2)
        return measure_saturated_ns(engine, target, 3) - baseline_ns


def print_ratio(name, bpfstat_ns, perf_ns, at_most):
    print_result(
        name, bpfstat_ns / perf_ns, "x", at_most=at_most, note=f"{bpfstat_ns:.0f} vs. {perf_ns:.0f}"
    )


if __name__ == "__main__":
    print_heading("Instructions added to each run vs. perf stat -b (emulated x86-64, Linux 6.12)")
    with targets.load("work_1600") as target:
        for name, events, goal in [
            ("cpu-clock alone", "cpu-clock", 0.7),
            ("four events", FOUR_EVENTS, 0.5),
            ("four events, none of them context-switches", FOUR_COUNTER_EVENTS, 0.5),
        ]:
            bpfstat_ns, perf_ns = (
                measure_stat_overhead(target, events),
                measure_perf_overhead(target, events),
            )
            print_ratio(f"every run, {name}", bpfstat_ns, perf_ns, goal)
        unfiltered = measure_stat_overhead(target, FOUR_EVENTS)
        filtered = measure_stat_overhead(
            target, FOUR_EVENTS, filters={"f": parse_filter("cpu == 0")}
        )
        print_result("  additional, for one filter", filtered - unfiltered)
    for program in ("tiny", "arithmetic", "map_heavy"):
        with targets.load(program) as target:
            bpfstat_ns, perf_ns = (
                measure_daemon_overhead(target, FOUR_EVENTS),
                measure_perf_overhead(target, FOUR_EVENTS),
            )
            print_ratio(f"default budget, four events, {program}", bpfstat_ns, perf_ns, 0.125)
