"""Measures the time per run independently of bpfstat."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager

from bpfskel import loaded
from tests.harness import perf
from tests.support.daemon import wait_until
from tests.support.traffic import Traffic


def measure_external_ns(target, runs=50_000):
    """Return the thread's CPU ns per run of `target`, including interrupts."""
    started_at = time.thread_time_ns()
    target.run(runs)
    return (time.thread_time_ns() - started_at) / runs


def measure_saturated_ns(engine, target, seconds):
    """Return the CPU ns per run of `target`, run continuously while `engine` collects."""
    with Traffic(target, batch=20_000) as traffic:
        engine.run_for(seconds)
    return traffic.cpu_seconds * 1e9 / traffic.runs


def count_links():
    return len(list(loaded.iter_ids(loaded.ObjectKind.LINK)))


@contextmanager
def run_perf_stat(target, events):
    """Yield a dictionary that is filled with perf's counts when the block exits."""
    command = [perf.ensure_binary(), "stat", "-j", "-b", str(target.id), "-e", events]
    counts, link_count = {}, count_links()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: count_links() >= link_count + 2 * len(events.split(",")))
            time.sleep(0.2)
            yield counts
        finally:
            process.send_signal(signal.SIGINT)
        for line in process.stderr:
            if line.startswith("{"):
                row = json.loads(line)
                counts[row["event"]] = row["counter-value"]
