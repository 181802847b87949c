"""The error of reported values, in a guest where one instruction takes one nanosecond."""

from bpfstat.model.counters import CPU_SECONDS, RUN_SECONDS, RUNS, subtract_counters
from tests.support import targets
from tests.support.profiles import run_continuously
from tests.support.traffic import Traffic
from tests.support.watching import Watch, get_ns_per_run

from .probe import FOUR_EVENTS
from .report import compute_percent_error, print_heading, print_result
from .timing import measure_external_ns, run_perf_stat

DAEMON_SETTINGS = {"budget": 0.01, "interval": 1}


def measure_true_ns(target):
    """Return the ns per run of `target`, minus those of an empty program."""
    with targets.load("tiny") as tiny:
        return measure_external_ns(target) - measure_external_ns(tiny)


def benchmark_net_time(program):
    with targets.load(program) as target:
        true_ns = measure_true_ns(target)
        with run_perf_stat(target, FOUR_EVENTS) as counts:
            target.run(5000)
        perf_note = (
            f"perf: {compute_percent_error(float(counts['cpu-clock']) * 1e6 / 5000, true_ns):+.0f}%"
        )
        for method, selected in (("probe", [target]), ("kernel statistics", [])):
            with Watch(*selected, events=FOUR_EVENTS, **DAEMON_SETTINGS) as engine:
                engine.wait_until_probed(*selected)
                with Traffic(target, batch=20, pause=0.005):
                    engine.run_for(1)
                error = compute_percent_error(
                    get_ns_per_run(engine.get_row(target).counters), true_ns
                )
            print_result(
                f"{program}, {method}", error, "%", within=3, note=perf_note * bool(selected)
            )


def benchmark_subsampling(name, program, **traffic_options):
    with targets.load(program) as target:
        true_ns, baseline_ns = measure_true_ns(target), measure_external_ns(target)
        with Watch(target, events=FOUR_EVENTS, **DAEMON_SETTINGS) as engine:
            engine.wait_until_probed(target)
            before, overhead_before = (
                engine.get_row(target).counters,
                engine.take_snapshot().overhead,
            )
            with Traffic(target, **traffic_options) as traffic:
                engine.run_for(4)
                coverage = engine.get_row(target).coverage["time"]
            deltas = subtract_counters(before, engine.get_row(target).counters)
            reported = sum(
                subtract_counters(overhead_before, engine.take_snapshot().overhead).values()
            )
    assert deltas[RUNS] == traffic.runs, "runs must be exact"
    error = compute_percent_error(deltas[RUN_SECONDS] * 1e9, true_ns * traffic.runs)
    print_result(
        f"{name}: total time", error, "%", within=3, note=f"{coverage:.1%} of runs measured"
    )
    if not traffic_options.get("pause"):
        slowdown = traffic.cpu_seconds - baseline_ns * traffic.runs / 1e9
        print_result(
            f"{name}: reported overhead vs. slowdown",
            compute_percent_error(reported, slowdown),
            "%",
            within=30,
        )


def benchmark_chain_split(seconds, **settings):
    with targets.Chain() as chain, Watch(**settings) as engine:
        # In another process, since a CPU that only bpfstat's process uses is sampled as idle.
        with run_continuously(chain.entry):
            engine.run_for(seconds)
        entry, callee = (
            engine.get_row(p).counters[CPU_SECONDS] for p in (chain.entry, chain.callee)
        )
    share = 100 * entry / (entry + callee)
    print_result(
        "entry program's share of a 1:3 chain, minus 25%",
        share - 25,
        "pts",
        within=3,
        note=f"{share:.1f}%",
    )


if __name__ == "__main__":
    print_heading("Error of the net time per run (emulated x86-64, Linux 6.12)")
    for program in ("work_1000", "work_1600", "arithmetic", "map_heavy"):
        benchmark_net_time(program)
    print_heading("Estimates of a subsampled probe with four events; runs are exact (emulated)")
    benchmark_subsampling("steady", "arithmetic", batch=20_000)
    benchmark_subsampling("steady, map-heavy", "map_heavy", batch=5_000)
    benchmark_subsampling("bursty", "arithmetic", batch=50_000, pause=0.3)
    benchmark_subsampling("alternating short and long", "alternating", batch=5_000)
    print_heading("CPU time from samples (emulated)")
    benchmark_chain_split(30, **DAEMON_SETTINGS)
