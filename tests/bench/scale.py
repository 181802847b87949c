"""The daemon's CPU time and memory on this host, by program count and process count."""

import os
import re
import statistics
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bpfstat.discover import access
from tests.support import targets
from tests.support.daemon import Daemon, get_cpu_seconds
from tests.support.watching import Watch

from .report import print_heading, print_result

SECONDS, SCRAPE_SECONDS = 30, 15
SMAPS_ENTRY = re.compile(
    r"^\w+-\w+ \S+ \S+ (\S+ \d+).*?^Rss: +(\d+).*?^Anonymous: +(\d+)", re.M | re.S
)


@contextmanager
def load_programs(count):
    with ExitStack() as stack:
        yield [stack.enter_context(targets.load("work_0")) for _ in range(count)]


def get_resident_mib(pids):
    """Count each file's pages once. PSS would assign a share to this process, which maps them."""
    anonymous, files = 0, Counter()
    for pid in pids:
        process_files = Counter()
        for name, resident, private in SMAPS_ENTRY.findall(Path(f"/proc/{pid}/smaps").read_text()):
            anonymous += int(private)
            process_files[name] += int(resident) - int(private)
        files |= process_files
    return (anonymous + files.total()) / 1024


def measure_cpu_and_memory(daemon, generate_load, seconds=SECONDS):
    """Return the CPU usage (percent of a core) and peak MiB of the collector and exporter."""

    def get_total_cpu_seconds():
        return sum(map(get_cpu_seconds, pids))

    daemon.scrape()
    time.sleep(5)
    pids, memory = (daemon.process.pid, daemon.exporter_pid), 0
    started_at, before = time.monotonic(), get_total_cpu_seconds()
    for _ in range(seconds // SCRAPE_SECONDS):
        deadline = time.monotonic() + SCRAPE_SECONDS
        daemon.fetch()
        memory = max(memory, get_resident_mib(pids))
        while time.monotonic() < deadline:
            generate_load()
            time.sleep(0.5)
    return 100 * (get_total_cpu_seconds() - before) / (time.monotonic() - started_at), memory


def measure_median_ms(action, rounds=15):
    def measure_once():
        started_at = time.perf_counter()
        action()
        return (time.perf_counter() - started_at) * 1000

    return statistics.median(measure_once() for _ in range(rounds))


def benchmark_programs(count, max_percent=None, max_mib=None):
    with load_programs(count) as programs:

        def run_programs():
            for program in programs[::5]:
                program.run()

        with Daemon("--max-programs", count + 100) as daemon:
            cpu_percent, memory = measure_cpu_and_memory(daemon, run_programs, 2 * SECONDS)
            scrape_ms = measure_median_ms(daemon.fetch)
        print_result(
            f"{count:,} programs, a fifth of them running: CPU",
            cpu_percent,
            "%",
            at_most=max_percent,
        )
        print_result("  memory of both processes", memory, "MiB", at_most=max_mib)
        print_result("  one scrape", scrape_ms, "ms")
        with Watch(budget=0.01, interval=1) as engine:
            engine.run_for(4)
            bpfstat_ms = measure_median_ms(
                lambda: (run_programs(), engine.collect())
            ) - measure_median_ms(run_programs)
        command = ["bpftool", "-j", "prog", "show"]
        bpftool_ms = measure_median_ms(
            lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        )
        note = f"{bpfstat_ms:.1f} vs. {bpftool_ms:.1f} ms"
        print_result(
            "  one collection vs. bpftool",
            bpfstat_ms / bpftool_ms,
            "x",
            at_most=max_mib and 0.5,
            note=note,
        )


def benchmark_processes(count):
    """Pin two ownerless programs per second, so that each owner search scans every process."""
    with ExitStack() as stack:
        for _ in range(count):
            sleeper = stack.enter_context(subprocess.Popen(["sleep", "600"]))
            stack.callback(sleeper.kill)
        pin_directory = stack.enter_context(targets.mount_private_bpffs())
        daemon = stack.enter_context(Daemon())

        def load_and_pin_program():
            with targets.load("work_0") as program:
                program.pin(pin_directory / str(program.id))

        with load_programs(50):
            print_result(
                f"{count:,} processes, 50 programs: CPU",
                measure_cpu_and_memory(daemon, lambda: None)[0],
                "%",
                at_most=0.5,
            )
        # The owner searches first use up their rate limiter's burst capacity.
        for minute in (1, 2, 3):
            cpu_percent, _ = measure_cpu_and_memory(daemon, load_and_pin_program, 2 * SECONDS)
            print_result(
                f"  with two new ownerless programs a second, minute {minute}", cpu_percent, "%"
            )


if __name__ == "__main__":
    access.raise_limits()
    print_heading(
        f"The default daemon, scraped every {SCRAPE_SECONDS} s (this host, {os.cpu_count()} CPUs)"
    )
    benchmark_programs(50, max_percent=0.5)
    benchmark_programs(1000, max_percent=1, max_mib=80)
    benchmark_programs(10_000)
    benchmark_processes(5000)
