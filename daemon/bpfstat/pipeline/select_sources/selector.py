"""Chooses the method that supplies each program's runs and CPU time in each interval."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from ...collectors.base import ProgramCounters
from ...collectors.calibration import RARE
from ...collectors.probes.collector import ProbeReading
from ...collectors.statistics.collector import StatisticsReading, has_miss_counter
from ...discover.listing import Listing
from ...model.counters import (
    CPU_SECONDS,
    RECURSION_MISSES,
    RUN_SECONDS,
    RUNS,
    SAMPLES,
    TIME,
    TIMED_BY_KERNEL,
    TIMED_RUNS,
    CounterKey,
    CounterKind,
    Counters,
    Method,
    add_counters,
)
from ...model.program import Program
from ...model.snapshot import ProgramStatus, Sources
from ..classify import ClassifiedSamples, Hits
from .chains import ChainShares, SampledSeconds, group_by_entry
from .high_rate_estimator import HighRateEstimator, RunEstimate

# These can run with interrupts disabled, where no timer fires, so their run time is the total.
IRQS_DISABLED_TYPES = {
    "kprobe", "tracepoint", "perf_event", "raw_tracepoint", "raw_tracepoint_writable", "tracing",
    "struct_ops",
}  # fmt: skip
_PMU_RAISES_NMI = os.uname().machine == "x86_64"
_HIGH_RATE_CPU_SHARE = 0.005  # A run rate is high if timing the runs takes this much of a CPU.
_ABSENT_ESTIMATES = (RunEstimate.BELOW_RESOLUTION, RunEstimate.NOT_SAMPLED)


class CallGraph(Protocol):
    def get_callers(self, program_id: int) -> frozenset[int]: ...
    def is_tail_called(self, program_id: int) -> bool | None: ...
    def is_uprobe(self, program_id: int) -> bool: ...


class SourceSelector:
    def __init__(self, graph: CallGraph) -> None:
        self._graph = graph
        self._programs: dict[int, Program] = {}
        self._samples: ClassifiedSamples | None = None
        self._statistics: StatisticsReading | None = None
        self._probes = ProbeReading()
        self._chain_shares = ChainShares()
        self._estimators: dict[int, HighRateEstimator] = {}  # of the programs with a high run rate
        self._estimates: dict[int, RunEstimate] = {}
        self._nested_probe_seconds = defaultdict[int, float](float)  # not yet subtracted
        self._entered_ids: set[int] = set()  # These have run other than by a tail call.
        self.chains: dict[int, SampledSeconds] = {}  # the last interval's samples, by entry program

    def update_readings(
        self,
        listing: Listing,
        samples: ClassifiedSamples | None,
        statistics: StatisticsReading | None,
        probes: ProbeReading | None,
        others: Iterable[ProgramCounters] = (),
    ) -> None:
        """Take one collection's readings, which can still cover `listing.removed`."""
        self._samples, self._statistics = samples, statistics
        self._probes = probes or ProbeReading()
        self._programs |= {program.id: program for program in listing.added}
        for program_id, seconds in self._probes.nested_probe_seconds.items():
            self._nested_probe_seconds[program_id] += seconds
        # These deltas are the same for all measurements, and need no further decision.
        self._direct_deltas = defaultdict[int, Counters](dict)
        for program_id, counters in (item for reading in others for item in reading.items()):
            add_counters(self._direct_deltas[program_id], counters)
        self._add_samples()
        self._kernel_deltas = self._build_kernel_deltas()
        for entry, chain_samples in self.chains.items():
            if self._may_run_with_irqs_disabled(entry):
                self._chain_shares.add_samples(entry, chain_samples)
        if not samples:
            self._chain_shares = ChainShares()
        ran = {
            i for i, by_handle in self._probes.counters.items() if _has_runs(*by_handle.values())
        }
        ran |= {i for i, counters in self._kernel_deltas.items() if _has_runs(counters)}
        self._entered_ids |= ran
        for program_id in ran:
            self._chain_shares.update_shares(program_id)

    def forget_programs(self, program_ids: set[int]) -> None:
        self._entered_ids -= program_ids
        self._chain_shares.forget_programs(program_ids)
        for table in (
            self._programs,
            self._estimators,
            self._estimates,
            self._nested_probe_seconds,
        ):
            for program_id in program_ids & table.keys():
                del table[program_id]

    def get_deltas(self, handle: int, raw: bool) -> dict[int, Counters]:
        """Return each program's increases in the last interval, for one measurement."""
        deltas = defaultdict[int, Counters](dict)
        deltas.update({i: dict(counters) for i, counters in self._direct_deltas.items()})
        probed = {i: views[handle] for i, views in self._probes.counters.items() if handle in views}
        for method, by_program in (Method.KERNEL, self._kernel_deltas), (Method.PROBE, probed):
            for program_id, counters in by_program.items():
                if raw and method is Method.KERNEL and self._statistics and RUNS in counters:
                    overhead = counters[RUNS] * self._statistics.overhead.value / 1e9
                    counters = counters | {RUN_SECONDS: counters[RUN_SECONDS] + overhead}
                add_counters(deltas[program_id], counters)
                if RUN_SECONDS in counters and self._uses_run_time(program_id, method):
                    for member, share in self._chain_shares.get_shares(program_id).items():
                        if not self._uses_samples(member):
                            seconds = counters[RUN_SECONDS] * share
                            add_counters(deltas[member], {CPU_SECONDS: seconds})
        return deltas

    def get_status(self, program: Program, handle: int, raw: bool) -> ProgramStatus:
        """Return how `program` is being measured, whatever the measurement selects."""
        status = self._select_run_source(program, handle, raw)
        run_method, cpu_method = status.sources
        if (
            self._uses_samples(program.id)
            or program.id in self._chain_shares.members
            or status.runs_absent == RunEstimate.BELOW_RESOLUTION
        ):
            cpu_method = Method.SAMPLE
        elif run_method and self._uses_run_time(program.id, run_method):
            cpu_method = run_method
        return status._replace(
            sources=Sources(run_method, cpu_method),
            callers=self._graph.get_callers(program.id),
            counts_misses=self._statistics is not None and has_miss_counter(program),
        )

    def is_only_tail_called(self, program_id: int) -> bool | None:
        """Probes and statistics would both show such a program as idle. None means unknown."""
        return program_id not in self._entered_ids and self._graph.is_tail_called(program_id)

    def _select_run_source(self, program: Program, handle: int, raw: bool) -> ProgramStatus:
        absent, statistics = ProgramStatus(program, Sources(None, None)), self._statistics
        if self.is_only_tail_called(program.id) is not False:
            return absent
        if probe := self._probes.states.get(program.id, {}).get(handle):
            return ProgramStatus(
                program,
                Sources(Method.PROBE, None),
                events=probe.events,
                coverage=probe.coverage,
                subtracted=probe.subtracted,
            )
        # An extension is entered by a jump, which the kernel's statistics do not see.
        if not (statistics and statistics.coverage) or program.type == "ext":
            return absent
        if (estimate := self._estimates.get(program.id)) in _ABSENT_ESTIMATES:
            return absent._replace(runs_absent=str(estimate))
        is_rare = statistics.run_rates.get(program.id, 0.0) < RARE
        overhead = statistics.rare_overhead if is_rare else statistics.overhead
        return ProgramStatus(
            program,
            Sources(Method.KERNEL, None),
            coverage=dict.fromkeys(("runs", TIME), statistics.coverage),
            subtracted={} if raw else {TIME: overhead},
            runs_lag=estimate is not RunEstimate.SAMPLES,
        )

    def _add_samples(self) -> None:
        deltas, sampled_seconds = self._direct_deltas, SampledSeconds()
        self._sample_counts: dict[int, int] = {}
        for event, hits in self._samples.hits.items() if self._samples else ():
            for program_id, count, amount in _sum_by_program(hits):
                if event == TIME:
                    sampled_seconds[program_id] = amount / 1e9
                    self._sample_counts[program_id] = count
                    if self._uses_samples(program_id):
                        deltas[program_id] |= {SAMPLES: count, CPU_SECONDS: amount / 1e9}
                    elif program_id in self._chain_shares.members or self._graph.get_callers(
                        program_id
                    ):
                        deltas[program_id][SAMPLES] = count
                elif _PMU_RAISES_NMI or self._uses_samples(program_id):
                    deltas[program_id][CounterKey(CounterKind.SELF_EVENTS, event)] = amount
        statistics = self._statistics
        # A high-rate program that shares its CPU can miss a window, and still has its callees.
        time_rates = {i: estimator.time_rate for i, estimator in self._estimators.items()}
        time_rates |= statistics.time_rates if statistics else {}
        cost = sum(statistics.run_rates.values()) * statistics.run_cost if statistics else 0.0
        if cost < _HIGH_RATE_CPU_SHARE / 2 and not self._estimators:  # Other chains are not needed.
            is_needed = self._may_run_with_irqs_disabled
            sampled_seconds = {i: n for i, n in sampled_seconds.items() if is_needed(i)}
        self.chains = group_by_entry(sampled_seconds, self._graph.get_callers, time_rates)

    def _build_kernel_deltas(self) -> dict[int, Counters]:
        """Return the increases by the kernel's statistics, of the programs that no probe counts."""
        deltas, statistics = defaultdict[int, Counters](dict), self._statistics
        self._estimates = {}
        if not statistics:
            self._estimators = {}
            return deltas
        for program_id, misses in statistics.misses.items():
            deltas[program_id][RECURSION_MISSES] = misses
        self._update_estimates(statistics)
        for program_id, runs, seconds, _, weight in statistics.observations:
            if program_id not in self._probes.counted:
                estimate = self._estimates.get(program_id, RunEstimate.WINDOWS)
                increase: Counters = {TIMED_BY_KERNEL: runs}
                if estimate is RunEstimate.WINDOWS:
                    net_seconds = self._subtract_nested_probes(program_id, seconds * weight)
                    increase |= _build_run_counters(runs * weight, net_seconds)
                elif estimate in _ABSENT_ESTIMATES:
                    increase[CounterKey(CounterKind.UNCOUNTED_RUNS, str(estimate))] = runs
                add_counters(deltas[program_id], increase)
        for program_id, estimate in self._estimates.items():
            chain_samples = self.chains.get(program_id, {})
            if estimate in (RunEstimate.SAMPLES, RunEstimate.BELOW_RESOLUTION):
                for member in chain_samples:
                    self._direct_deltas[member][SAMPLES] = self._sample_counts[member]
            if estimate is RunEstimate.SAMPLES:
                seconds = sum(chain_samples.values())
                run_count = seconds / self._estimators[program_id].seconds_per_run
                add_counters(deltas[program_id], _build_run_counters(run_count, seconds))
            elif estimate is RunEstimate.BELOW_RESOLUTION:
                for member, seconds in chain_samples.items():
                    if not self._uses_samples(member):
                        add_counters(self._direct_deltas[member], {CPU_SECONDS: seconds})
        return deltas

    def _update_estimates(self, statistics: StatisticsReading) -> None:
        estimators = self._estimators
        for _ in range(statistics.windows):
            for estimator in estimators.values():
                estimator.end_window()
        if not statistics.in_windows:
            estimators.clear()
        window_seconds = defaultdict[int, float](float)
        for observation in statistics.observations:
            window_seconds[observation.program_id] += observation.seconds * observation.weight
            if observation.runs * statistics.run_cost > _HIGH_RATE_CPU_SHARE * observation.span:
                estimator = estimators.setdefault(observation.program_id, HighRateEstimator())
                estimator.add_observation(observation, statistics.slowdown)
        for program_id, estimator in list(estimators.items()):
            sampled_seconds = sum(self.chains.get(program_id, {}).values())
            estimator.add_run_time(window_seconds[program_id], sampled_seconds)
            if estimator.has_expired or program_id in self._probes.counted:
                del estimators[program_id]
            elif statistics.in_windows:
                # A run's time is no divisor if it includes sleep, or our probe on an extension.
                is_inflated = (
                    self._may_sleep(program_id) or program_id in self._nested_probe_seconds
                )
                self._estimates[program_id] = estimator.select_estimate(
                    statistics.overhead.value,
                    self._samples is not None and not is_inflated,
                    self._may_run_with_irqs_disabled(program_id),
                )

    def _subtract_nested_probes(self, program_id: int, seconds: float) -> float:
        if program_id not in self._nested_probe_seconds:
            return seconds
        subtracted = min(self._nested_probe_seconds[program_id], seconds)
        self._nested_probe_seconds[program_id] -= subtracted
        return seconds - subtracted

    def _uses_samples(self, program_id: int) -> bool:
        """Return whether samples alone supply the program's CPU time."""
        program = self._programs.get(program_id)
        is_visible = bool(self._samples and program and program.jited)
        return is_visible and not self._may_run_with_irqs_disabled(program_id)

    def _uses_run_time(self, program_id: int, method: Method) -> bool:
        """Run time supplies CPU time, unless it is part of the caller's or includes sleep."""
        if self._uses_samples(program_id) or not (program := self._programs.get(program_id)):
            return False
        return program.type != "ext" and (method is Method.PROBE or not self._may_sleep(program_id))

    def _may_run_with_irqs_disabled(self, program_id: int) -> bool:
        program = self._programs.get(program_id)
        is_listed = program is not None and program.type in IRQS_DISABLED_TYPES
        return is_listed and not self._may_sleep(program_id)

    def _may_sleep(self, program_id: int) -> bool:
        program = self._programs.get(program_id)
        if program and program.sleepable is None:
            # A kernel that refuses iterators also refuses the other sleepable tracing programs.
            return program.type == "kprobe" and self._graph.is_uprobe(program_id)
        return bool(program and program.sleepable)


def _build_run_counters(runs: float, seconds: float) -> Counters:
    return {RUNS: runs, TIMED_RUNS: runs, RUN_SECONDS: seconds}


def _has_runs(*deltas: Counters) -> bool:
    return any(counters.get(RUNS) or counters.get(TIMED_BY_KERNEL) for counters in deltas)


def _sum_by_program(hits: Hits) -> list[tuple[int, int, float]]:
    """Return each program's id, sample count and amount of the event."""
    ids, inverse, counts = np.unique(hits.programs, return_inverse=True, return_counts=True)
    amounts = np.bincount(inverse, hits.amounts, len(ids))
    return list(zip(ids.tolist(), counts.tolist(), amounts.tolist(), strict=True))
