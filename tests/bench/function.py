"""The overhead per call of timing a kernel function, compared with `perf ftrace latency -b`."""

import os
import signal
import subprocess
import time

from bpfstat.collectors.guards import can_time_functions_by_fexit
from bpfstat.config.functions import Function
from bpfstat.discover.kernel import get_running_kernel
from tests.harness import perf
from tests.support.daemon import wait_until
from tests.support.watching import Watch

from .report import print_heading, print_result
from .timing import count_links

FUNCTION, CALL_COUNT = "__task_pid_nr_ns", 50_000  # which getppid() calls once


def measure_ns_per_call():
    started_at = time.thread_time_ns()
    for _ in range(CALL_COUNT):
        os.getppid()
    return (time.thread_time_ns() - started_at) / CALL_COUNT


if __name__ == "__main__":
    release = os.uname().release
    print_heading(f"Instructions added to a call vs. perf ftrace latency -b (emulated {release})")
    baseline_ns = measure_ns_per_call()
    with Watch(all_programs=False, functions=(Function(FUNCTION),)):
        bpfstat_ns = measure_ns_per_call() - baseline_ns
    command = [perf.ensure_binary(), "ftrace", "latency", "-b", "-a", "-n", "-T", FUNCTION]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        wait_until(lambda: count_links() >= 2)
        time.sleep(0.5)
        perf_ns = measure_ns_per_call() - baseline_ns
        process.send_signal(signal.SIGINT)
        assert "DURATION" in process.stdout.read()
    method, goal = (
        ("fentry and fexit", 0.5)
        if can_time_functions_by_fexit(get_running_kernel())
        else ("kprobes", 1)
    )
    print_result(
        f"by {method}",
        bpfstat_ns / perf_ns,
        "x",
        at_most=goal,
        note=f"{bpfstat_ns:.0f} vs. {perf_ns:.0f}",
    )
