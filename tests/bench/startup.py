"""The time until the first count is printed, compared with perf."""

import resource
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.harness import perf
from tests.support import targets
from tests.support.daemon import Daemon

from .probe import FOUR_EVENTS
from .report import print_heading, print_result

BPFSTAT = Path(sys.executable).with_name("bpfstat")
INTERVAL_MS = 30


@contextmanager
def run_tracers(count):
    """Run `count` programs once or twice per interval, for nonzero counts at negligible load."""
    stopped = threading.Event()

    def rename_thread():
        while not stopped.wait(INTERVAL_MS / 2000):
            Path("/proc/thread-self/comm").write_text("driver")

    with ExitStack() as stack:
        programs = [
            stack.enter_context(targets.load("tiny_tracer", "tracers")) for _ in range(count)
        ]
        for program in programs:
            stack.enter_context(program.attach("task_rename"))
        threading.Thread(target=rename_thread, daemon=True).start()
        stack.callback(stopped.set)
        yield programs


def measure_first_count_ms(command, programs):
    """Return the ms until the first count, minus the interval; infinity if nothing was counted."""
    ids = ",".join(str(program.id) for program in programs)
    flags = f"-b {ids} -e {FOUR_EVENTS} -I {INTERVAL_MS} --interval-count 1 -x,"
    started_at = time.perf_counter()
    with subprocess.Popen([*command, *flags.split()], stderr=subprocess.PIPE, text=True) as process:
        first_line = next(line for line in process.stderr if "cpu-clock" in line)
        elapsed = time.perf_counter() - started_at
        process.stderr.read()
    return float("inf") if "not counted" in first_line else elapsed * 1000 - INTERVAL_MS


def measure_best_times(command, programs):
    """Return the minimum ms for one program, for all, and per additional program.

    The first round also warms the page cache.
    """
    one_ms, all_ms = (
        min(measure_first_count_ms(command, selected) for _ in range(2))
        for selected in (programs[:1], programs)
    )
    return one_ms, all_ms, (all_ms - one_ms) / (len(programs) - 1)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 65536))  # perf needs thousands
    with run_tracers(100) as programs:
        perf_times = measure_best_times([perf.ensure_binary(), "stat"], programs)
        times_by_mode = {"as root": measure_best_times([BPFSTAT, "stat"], programs)}
        with Daemon() as daemon:
            daemon.scrape()
            client = [BPFSTAT, "stat", "--socket", daemon.socket]
            times_by_mode["through the daemon"] = measure_best_times(client, programs)
    for mode, times in times_by_mode.items():
        print_heading(f"Time to the first count of four events {mode} vs. perf (emulated x86-64)")
        names = "1 program", "100 programs", "each additional program"
        for name, bpfstat_ms, perf_ms in zip(names, times, perf_times, strict=True):
            print_result(
                name, bpfstat_ms / perf_ms, "x", note=f"{bpfstat_ms:.4g} vs. {perf_ms:.4g} ms"
            )
