"""A simulated host with a fake clock and scripted collectors, on which the real engine runs."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import numpy as np

from bpfstat.collectors.base import Collector, CollectorContext
from bpfstat.collectors.probes.collector import ProbeReading
from bpfstat.collectors.probes.views import ProbeState
from bpfstat.collectors.samples.collector import SampleReading
from bpfstat.collectors.samples.hook_symbols import build_hook_table
from bpfstat.collectors.samples.side_band import SideBand
from bpfstat.collectors.samples.stacks import Samples, Stacks
from bpfstat.collectors.statistics.collector import Observation, StatisticsReading
from bpfstat.config.settings import Settings
from bpfstat.discover.cpu_state import CpuState
from bpfstat.discover.hooks import Extent, HookSite
from bpfstat.discover.kernel import Kernel
from bpfstat.discover.listing import Listing
from bpfstat.engine.engine import Engine
from bpfstat.model.counters import (
    RUN_SECONDS,
    RUNS,
    TIME,
    TIMED_RUNS,
    CounterKey,
    CounterKind,
    Method,
)
from bpfstat.model.program import Program
from bpfstat.model.snapshot import Estimate

SAMPLE_PERIOD_SECONDS, RUN_COST_SECONDS, WINDOW_COVERAGE = 0.004, 80e-9, 0.01
PROGRAM_ADDRESS, INTERRUPT_ADDRESS = 0x100, 0x1000
HOOK_ADDRESSES = {"xdp": 0x2000, "kprobe": 0x3000}  # by program type
HOOK_TABLE = build_hook_table(
    {INTERRUPT_ADDRESS: (INTERRUPT_ADDRESS + 1, HookSite(""), Extent.INTERRUPT)}
    | {at: (at + 1, HookSite(hook), Extent.CALLEES) for hook, at in HOOK_ADDRESSES.items()},
    has_kernel_symbols=True,
)


class Workload(NamedTuple):
    """How a program runs. Each run also spends `hook_ns` in its hook."""

    runs_per_second: float
    run_ns: float = 1000
    hook_ns: float = 0
    cgroup_id: int = 1  # 0 means in an interrupt
    visible_share: float = 1.0  # The rest runs with interrupts disabled.


class FakeClock:
    def __init__(self):
        self.time = 1000.0

    def get_time(self):
        return self.time

    def get_cpu_time(self):
        return 0.0

    def wait_for_input(self, fds, until):
        self.time = max(self.time, until)
        return []


class FakeAttachments:
    def __init__(self):
        self.owners, self.entries, self.tasks, self.revision = {}, {}, {}, 0

    def track(self, added, removed):
        self.revision += bool(removed)

    def get_labels(self, program_id):
        return self.owners[program_id], ""

    def get_owner(self, program_id):
        return self.owners[program_id]

    def get_callers(self, program_id):
        return frozenset(self.entries.get(program_id, ()))

    def is_tail_called(self, program_id):
        return program_id in self.entries

    def get_attach_points(self, program_id):
        return set() if program_id in self.entries else None


class FakeCgroups:
    def get_absence_reason(self):
        return ""

    def register_cgroups(self, paths):
        pass

    def get_names(self, cgroup_ids):
        return {cgroup_id: f"service-{cgroup_id}" for cgroup_id in cgroup_ids}


class SimulatedHost:
    kernel, load_events_fd = Kernel((7, 3)), -1

    def __init__(self, seed=0):
        self.clock, self.random = FakeClock(), random.Random(seed)
        self.attachments, self.cgroups = FakeAttachments(), FakeCgroups()
        self.programs, self.workloads, self.failing_collectors = {}, {}, set()
        self._ids, self._listed = itertools.count(1), {}

    def load_program(self, program_type, workload, owner="agent", name="p", entry_id=None):
        """With `entry_id`, the program is reached only by that program's tail calls."""
        program_id = next(self._ids)
        self.programs[program_id] = Program(
            program_id, name, program_type, function=name, sleepable=False
        )
        self.workloads[program_id], self.attachments.owners[program_id] = workload, owner
        if entry_id:
            self.attachments.entries[program_id] = [entry_id]
        return program_id

    def unload_program(self, program_id):
        del self.programs[program_id]

    def read_state(self, skipped_cpus):
        previous, self._listed = self._listed, dict(self.programs)
        added = [program for i, program in self._listed.items() if i not in previous]
        removed = [program for i, program in previous.items() if i not in self._listed]
        return Listing(self._listed, {}, 0, added, removed), CpuState({0: 0}, None, 1)

    def create_engine(self, collector_types=None):
        collector_types = collector_types or (FakeSampler, FakeStatistics, FakeProbes)
        return Engine(Settings(), CollectorContext(self, None), collector_types, self.clock)


class ScriptedCollector(Collector):
    def __init__(self, context):
        self.host, self._read_at = context.host, context.host.clock.time

    def apply_plan(self, plan):
        self.plan = plan
        return ()

    def read(self, required):
        if self.name in self.host.failing_collectors:
            raise RuntimeError("a scripted failure")
        seconds, self._read_at = self.host.clock.time - self._read_at, self.host.clock.time
        return self.build_reading(seconds)

    def get_entry_workloads(self):
        host, programs = self.host, self.plan.listing.programs
        return {i: host.workloads[i] for i in programs if i not in host.attachments.entries}


class FakeSampler(ScriptedCollector):
    name = Method.SAMPLE

    @staticmethod
    def is_needed(plan):
        return plan.has_unprobed_programs

    def build_reading(self, seconds):
        samples, listing = [], self.plan.listing
        for program in (*listing.programs.values(), *listing.removed):
            workload = self.host.workloads[program.id]
            periods = seconds * workload.runs_per_second / 1e9 / SAMPLE_PERIOD_SECONDS
            callers = [HOOK_ADDRESSES[program.type], 0 if workload.cgroup_id else INTERRUPT_ADDRESS]
            for program_id, leaf, nanoseconds in (
                (program.id, PROGRAM_ADDRESS, workload.run_ns * workload.visible_share),
                (0, 0, workload.hook_ns),
            ):
                count = int(periods * nanoseconds + self.host.random.random())
                samples += [(program_id, workload.cgroup_id, leaf, *callers)] * count
        table = np.array(samples, np.intp).reshape(-1, 5)
        programs, leaves = table[:, 0], 3 * np.arange(len(table))
        words = table[:, 2:].astype(np.uint64).ravel()
        stacks = Stacks(words, leaves, leaves + 3, leaves + 3 * (programs == 0))
        cgroups, side_band = table[:, 1].astype(np.uint64), SideBand({}, [], True)
        stream = Samples(0 * programs, programs, programs < 0, cgroups, stacks, side_band)
        amounts = np.full(len(table), SAMPLE_PERIOD_SECONDS * 1e9)
        return SampleReading({TIME: (stream, amounts)}, HOOK_TABLE)


class FakeStatistics(ScriptedCollector):
    """Counts in windows while timing every run would exceed the budget."""

    name = Method.KERNEL
    is_needed = staticmethod(FakeSampler.is_needed)

    def build_reading(self, seconds):
        workloads = self.get_entry_workloads()
        run_rates = {i: w.runs_per_second for i, w in workloads.items() if w.runs_per_second}
        time_rates = {i: rate * workloads[i].run_ns / 1e9 for i, rate in run_rates.items()}
        slowdown = sum(run_rates.values()) * RUN_COST_SECONDS
        is_windowed = slowdown > self.plan.settings.budget
        coverage = WINDOW_COVERAGE if is_windowed else 1.0
        span, overhead = seconds * coverage, Estimate(40, 2)
        observations = [
            Observation(i, rate * span, time_rates[i] * span, span, 1 / coverage)
            for i, rate in run_rates.items()
            if span
        ]
        rates, costs = (run_rates, time_rates), (RUN_COST_SECONDS, overhead, overhead)
        windows = is_windowed, int(is_windowed and span > 0)
        return StatisticsReading(
            observations, Counter(), coverage, *windows, *rates, *costs, slowdown=slowdown
        )


class FakeProbes(ScriptedCollector):
    name = Method.PROBE

    def build_reading(self, seconds):
        probed_ids = {i for policies in self.plan.policies.values() for i in policies}
        counters, states = {}, {}
        for program_id, workload in self.get_entry_workloads().items():
            if program_id in probed_ids:
                runs = workload.runs_per_second * seconds
                keys = (
                    RUNS,
                    TIMED_RUNS,
                    CounterKey(CounterKind.ENDED_RUNS),
                    CounterKey(CounterKind.MEASURED_RUNS, TIME),
                )
                increase = dict.fromkeys(keys, runs) | {RUN_SECONDS: runs * workload.run_ns / 1e9}
                state = ProbeState((TIME,), {"runs": 1.0, TIME: 1.0}, {})
                counters[program_id] = dict.fromkeys(self.plan.measurements, increase)
                states[program_id] = dict.fromkeys(self.plan.measurements, state)
        return ProbeReading(counters, counters.keys(), states)


def run_engine(engine, host, seconds):
    """Let `engine` work for `seconds` of the fake clock, and then collect."""
    deadline = host.clock.time + seconds
    while host.clock.time < deadline:
        engine.wait(deadline)
    engine.collect()
