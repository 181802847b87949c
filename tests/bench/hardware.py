"""Cycles and instructions, on the emulated PMU of arm64."""

from tests.support import targets
from tests.support.watching import Watch, get_events_per_run

from .accuracy import measure_true_ns
from .probe import measure_daemon_overhead, measure_stat_overhead
from .report import print_heading, print_result

EVENT_GROUP = "{cycles,instructions}"

if __name__ == "__main__":
    print_heading(
        "Instructions added to each run by cycles and instructions (emulated arm64, Linux 6.1)"
    )
    with targets.load("work_1600") as target:
        print_result(
            "every run, as one group", measure_stat_overhead(target, EVENT_GROUP), at_most=1400
        )
        print_result("every run, ungrouped", measure_stat_overhead(target, "cycles,instructions"))
        print_result("default budget", measure_daemon_overhead(target, EVENT_GROUP))
    print_heading("Error of the instruction count per run (emulated arm64)")
    for program in ("tiny", "work_1000", "arithmetic", "map_heavy"):
        with targets.load(program) as target:
            true_count, errors = measure_true_ns(target), {}
            for raw in (False, True):
                with Watch(target, events=EVENT_GROUP, all_programs=False, raw=raw) as engine:
                    target.run(50_000)
                    errors[raw] = (
                        get_events_per_run(engine.get_row(target).counters, "instructions")
                        - true_count
                    )
        print_result(
            f"{program}, of {true_count:.0f}",
            errors[False],
            within=10,
            note=f"raw: {errors[True]:+.0f}",
        )
