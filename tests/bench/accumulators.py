"""The cost of reading probes on a large host, with synthetic records for every CPU."""

import time
from types import SimpleNamespace
from unittest import mock

import numpy as np

from bpfstat.collectors.accumulators import get_accumulator_layout
from bpfstat.collectors.probes import probe as probe_module
from bpfstat.collectors.probes.factory import ProbeCosts
from bpfstat.collectors.probes.pair import Slot
from bpfstat.collectors.probes.views import ProbeView
from bpfstat.config.events import parse_events
from bpfstat.config.settings import MeasurementConfig
from bpfstat.discover.selection import ProbePolicy
from bpfstat.model.program import Program
from bpfstat.model.snapshot import Estimate
from tests.support.watching import Watch

from .report import print_heading, print_result

CPU_COUNT, PROGRAM_COUNT, SCRAPE_SECONDS = 256, 500, 15


EVENTS = parse_events(["{cycles,instructions}"])  # the daemon's default


def make_fake_factory():
    labels = ["time", *(event.label for event in EVENTS[0])]
    return SimpleNamespace(
        template=None,
        groups=EVENTS,
        labels=labels,
        events=labels,
        switch_rows=0,
        timers={1: 0, 2: 0},
        timed_by_progress={0},
        applies=np.ones((len(labels), CPU_COUNT)),
        running=np.ones((len(labels), CPU_COUNT)),
        get_costs=lambda: ProbeCosts(30e-9, 1e-9),
        get_overheads=lambda *_: dict.fromkeys(labels, Estimate(20, 1)),
    )


def make_fake_pair(*_):
    records = np.zeros(CPU_COUNT, get_accumulator_layout(2))
    return SimpleNamespace(
        all_runs=records,
        records={Slot(): records},
        fentry=SimpleNamespace(get_run_counts=lambda: (0, 0, 0)),
        is_in_run=lambda: np.zeros(CPU_COUNT, bool),
        set_overhead=lambda _: None,
        set_share=lambda _: None,
        close=lambda: None,
    )


def simulate_runs(records):
    for name, increment in {"taken": 100, "skipped": 900, "measured": 100, "ns": 50_000}.items():
        records["sums"][name] += increment
    records["buckets"][:, 8:12] += 25
    for name in ("count", "enabled", "running"):
        records["counters"]["sum"][name] += 50_000


def measure_cpu_seconds(action):
    cpu_time = time.thread_time()
    action()
    return time.thread_time() - cpu_time


if __name__ == "__main__":
    print_heading(
        f"Reading {PROGRAM_COUNT} probes on {CPU_COUNT} CPUs (synthetic records, this host)"
    )
    factory, programs = make_fake_factory(), [Program(n, "p", "xdp") for n in range(PROGRAM_COUNT)]
    views = {0: ProbeView.create(MeasurementConfig(), ProbePolicy(EVENTS), programs[0])}
    with mock.patch.multiple(probe_module, FentryFexitPair=make_fake_pair, loaded=mock.MagicMock()):
        probes = {
            program.id: probe_module.Probe(program, factory, views, False) for program in programs
        }
    with Watch(all_programs=False) as engine:
        collector = engine.get_collector("probe")
        collector._probes.update(probes)
        interval_seconds = scrape_seconds = 0
        for second in range(1, 2 * SCRAPE_SECONDS + 1):
            for _ in range(3):
                time.sleep(0.33)
                for probe in probes.values():
                    simulate_runs(probe._pair.all_runs)
                interval_seconds += measure_cpu_seconds(
                    lambda: collector.apply_shares(dict.fromkeys(collector.get_demand(()).costs, 1))
                )
            interval_seconds += measure_cpu_seconds(
                lambda: (collector._poller.poll_all(), collector.read(()))
            )
            if second % SCRAPE_SECONDS == 0:
                scrape_seconds += measure_cpu_seconds(lambda: collector.read(None))
    note = f"{1000 * scrape_seconds / 2:.0f} ms per scrape"
    print_result(
        f"polled every second, and read fully every {SCRAPE_SECONDS} s",
        100 * (interval_seconds + scrape_seconds) / second,
        "%",
        at_most=2,
        note=note,
    )
