"""500 probed programs under a soft limit of 1,024 descriptors."""

import os
import resource
import socket
import threading
import time
from contextlib import ExitStack
from itertools import pairwise

from bpfstat.discover import access
from tests.support import targets
from tests.support.daemon import Daemon, Scrape

from .report import print_heading, print_result

PROGRAM_COUNT = 500


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 524288))  # as systemd sets them


def record_heartbeats(systemd, heartbeats):
    while True:
        if b"WATCHDOG=1" in systemd.recv(4096):
            heartbeats.append(time.monotonic())


if __name__ == "__main__":
    print_heading(f"{PROGRAM_COUNT} probed programs (emulated x86-64, one CPU)")
    access.raise_limits()
    with ExitStack() as stack:
        for _ in range(PROGRAM_COUNT):
            stack.enter_context(targets.load("work_0"))
        systemd, heartbeats, latencies = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), [], []
        systemd.bind("\0notify")
        threading.Thread(target=record_heartbeats, args=(systemd, heartbeats), daemon=True).start()
        environment = os.environ | {"NOTIFY_SOCKET": "@notify", "WATCHDOG_USEC": "2000000"}
        daemon = stack.enter_context(
            Daemon("-b", "all", preexec_fn=limit_descriptors, env=environment)
        )
        started_at, text = time.monotonic(), daemon.fetch()
        while 'reason="pending"' in text:
            time.sleep(2)
            requested_at = time.monotonic()
            text = daemon.fetch()
            latencies.append(time.monotonic() - requested_at)
        note = (
            f"after {time.monotonic() - started_at:.0f} s"  # parsing the scrape takes even longer
        )
        probed_count = len(Scrape(text).select("program_info", method="probe"))
        print_result("unprobed programs", PROGRAM_COUNT - probed_count, at_most=0, note=note)
        print_result("maximum scrape latency while attaching", max(latencies), "s", at_most=10)
        print_result(
            "maximum interval between watchdog heartbeats",
            max(b - a for a, b in pairwise(heartbeats)),
            "s",
            at_most=2,
        )
