"""Reads the kernel's run-time statistics: continuously within the budget, or else in windows."""

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ...config.settings import UNLIMITED
from ...discover.kernel import parse_version
from ...model.counters import TIME, Method
from ...model.program import Program
from ...model.snapshot import Estimate
from ..base import ALL_PROGRAMS, Collector, CollectorContext, CollectorStatus, Demand, Plan
from .calibrator import StatisticsCalibrator
from .holder import ProgramHolder
from .scheduler import WindowScheduler
from .tracker import Observation as Observation
from .tracker import RunTracker

_SYSCTL = Path("/proc/sys/kernel/bpf_stats_enabled")
# The first version that counts each program type's skipped runs. Older kernels report 0.
_MISS_COUNTER_VERSIONS = {
    "tracing": (5, 12), "raw_tracepoint": (6, 1), "kprobe": (6, 7), "tracepoint": (6, 7),
}  # fmt: skip
_VERSION = parse_version(os.uname().release)


def has_miss_counter(program: Program) -> bool:
    return _MISS_COUNTER_VERSIONS.get(program.type, (math.inf,)) <= _VERSION


class StatisticsReading(NamedTuple):
    observations: list[Observation]
    misses: Mapping[int, int]
    coverage: float  # the share of the time that is counted; 0 while the statistics must stay off
    in_windows: bool  # at the start of the interval
    windows: int  # how many ended in the interval
    run_rates: Mapping[int, float]  # runs per second
    time_rates: Mapping[int, float]  # seconds of run time per second
    run_cost: float  # the seconds that timing adds to a run
    overhead: Estimate  # the nanoseconds of `run_cost` that the kernel reports as run time
    rare_overhead: Estimate
    lag: float = 0.0  # seconds since the end of the last counted stratum; may be negative
    slowdown: float = 0.0  # the share of the busiest CPU that timing every run takes


class StatisticsCollector(Collector[StatisticsReading]):
    name = Method.KERNEL

    def __init__(self, context: CollectorContext) -> None:
        self._host, self._holder = context.host, ProgramHolder()
        self._calibrator = StatisticsCalibrator(context.empty_program)
        self._tracker = RunTracker(self._calibrator)
        self._scheduler = WindowScheduler(self._calibrator, self._tracker, self._get_window_cost)
        self._was_in_windows, self._has_plan, self._cost_at_last_read = False, False, 0.0

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.has_unprobed_programs

    def close(self) -> None:
        self._scheduler.switch.disable()
        self._holder.release_programs()

    def apply_plan(self, plan: Plan) -> Collection[int]:
        is_first, self._plan, self._has_plan = not self._has_plan, plan, True
        self._tracker.update_programs(plan.listing, is_first)
        for handle, policies in plan.policies.items():
            if plan.measurements[handle].catch_new_programs:
                self._holder.hold_programs(p.id for p in plan.listing.added if p.id in policies)
        self._is_sysctl_set = _SYSCTL.read_bytes().strip() == b"1"
        # Switching interrupts every CPU. With an unlimited budget it happens only once.
        may_interrupt = not plan.settings.skipped_cpus or plan.settings.budget >= UNLIMITED
        self._scheduler.may_enable = self._is_sysctl_set or may_interrupt
        if is_first:
            self.apply_shares({})
        return ()

    def read(self, required: Collection[int] | None) -> StatisticsReading:
        calibrator, tracker, scheduler = self._calibrator, self._tracker, self._scheduler
        if not scheduler.windows:
            tracker.read_programs(None if required is None else [*self._holder, *required])
        # Closing the descriptors frees the programs that their owners have released.
        if held_ids := self._holder.release_programs():
            owned_ids = self._host.catalog.get_owned_ids() if self._host.kernel else held_ids
            self._holder.hold_programs(held_ids.intersection(owned_ids))
        if tracker.is_exact:
            calibrator.calibrate_if_due()
        self._cost_at_last_read = self._get_total_cost()
        reading = StatisticsReading(
            tracker.observations,
            tracker.misses,
            scheduler.coverage if scheduler.windows or tracker.is_exact else 0.0,
            self._was_in_windows,
            scheduler.ended_window_count,
            dict(tracker.run_rates),
            dict(tracker.time_rates),
            calibrator.run_cost,
            calibrator.overhead,
            calibrator.rare_overhead,
            time.monotonic() - scheduler.counted_until if scheduler.windows else 0.0,
            self._get_busiest_cpu_cost(),
        )
        tracker.observations, tracker.misses = [], Counter()
        self._was_in_windows, scheduler.ended_window_count = bool(scheduler.windows), 0
        return reading

    def get_demand(self, busy_programs: Collection[int]) -> Demand:
        if not self._scheduler.windows:
            self._tracker.poll_programs(busy_programs)
        if self._is_sysctl_set:
            return Demand()
        limit = max(self._plan.settings.budget, 2 * self._cost_at_last_read)
        has_surged = self._get_total_cost() > limit
        return Demand({ALL_PROGRAMS: self._get_busiest_cpu_cost()}, surged=has_surged)

    def apply_shares(self, shares: Mapping[int, float]) -> None:
        self._scheduler.set_share(shares.get(ALL_PROGRAMS, 1.0))
        self.wake_at = self._scheduler.wake_at

    def wake(self) -> None:
        self._scheduler.wake()
        self.wake_at = self._scheduler.wake_at

    def get_status(self) -> CollectorStatus:
        return CollectorStatus(
            self._scheduler.switch.overhead_seconds + self._tracker.overhead_seconds,
            "" if self._scheduler.may_enable else "isolated_cpus",
            {TIME: self._calibrator.overhead} if self._calibrator.history.warm else {},
            run_cost=self._calibrator.run_cost,
        )

    def _get_total_cost(self) -> float:
        return sum(self._tracker.run_rates.values()) * self._calibrator.run_cost

    def _get_busiest_cpu_cost(self) -> float:
        return self._plan.get_busiest_cpu_load(self._tracker.run_rates) * self._calibrator.run_cost

    def _get_window_cost(self) -> float:
        return max(self._get_busiest_cpu_cost(), self._plan.settings.budget)
