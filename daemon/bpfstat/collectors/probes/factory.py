"""The template and the calibrated overhead of probes for one list of events."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from bpfskel.closing import ClosingStack
from bpfskel.verifier import LoadError

from ... import cpus
from ...config.event import EventSource, Group
from ...model.counters import TIME
from ...model.snapshot import Estimate
from ..accumulators import Accumulators
from ..arithmetic import summarize_values
from ..calibration import BATCHES, EmptyProgram, Overhead
from ..cpu_events import CpuEvents
from .counters import PerfCounter
from .pair import FentryFexitPair
from .template import SharedResources, Template

log = logging.getLogger(__name__)

_MAX_BATCHES = 200  # about 40 ms, so that every multiplexed event is scheduled


class ProbeCosts(NamedTuple):
    """What a probe adds to a run, in seconds."""

    fixed: float
    reading: float  # additional, if the run is measured


class ProbeFactory(ClosingStack):
    """Keeps a probe on an empty program, so that recalibration patches no code."""

    def __init__(
        self, groups: tuple[Group, ...], counters: Sequence[PerfCounter], shared: SharedResources
    ) -> None:
        self.groups, events = groups, [event for group in groups for event in group]
        self.counters = [counter for counter in counters if counter.supported]
        switches = dict.fromkeys(e.label for e in events if e.source is EventSource.SWITCHES)
        self.labels = [TIME, *(counter.event.label for counter in self.counters)]
        self.events, self.switch_rows = (*self.labels, *switches), len(switches)
        self.multiplexed = {c.event.label for c in self.counters if c.event.multiplexes}
        # Both have a row for each of `events`, and a column for each CPU.
        self.applies, self.running = np.ones((2, len(self.events), cpus.get_slot_count()))
        for row, counter in enumerate(self.counters, 1):
            self.applies[row] = [*map(counter.applies_to, range(cpus.get_slot_count()))]
        # Keyed by whether the kernel's statistics are enabled, since they time probes too.
        self._history = {timed: defaultdict[str, Overhead](Overhead) for timed in (False, True)}
        self._overheads: dict[bool, list[dict[str, Estimate]]] = {}  # if not rare, and if rare
        self._costs: dict[bool, ProbeCosts] = {}
        self._events_per_ns: dict[str, float] = {}  # what a probe's work adds to each event

        with ExitStack() as stack:
            self._unprobed = stack.enter_context(EmptyProgram())
            self._probed = stack.enter_context(EmptyProgram())
            try:
                self.template = self._load_template(shared, shared.kernel.times_counters_reliably)
            except LoadError as error:
                # Some kernels keep bpf_perf_event_read_value from tracing programs.
                log.debug("trying again without times in the probe, after %s", str(error))
                self.template = self._load_template(shared, with_times=False)
            stack.enter_context(self.template)
            self._pair = stack.enter_context(self._create_pair())
            self.calibrate()
            self._stack = stack.pop_all()

    def get_costs(self, timed: bool = False) -> ProbeCosts:
        return self._costs.get(timed) or self._costs[not timed]

    @property
    def untimed_groups(self) -> set[CpuEvents]:
        """Return the groups that can multiplex without the probes learning when."""
        rows = enumerate(self.counters, 1)
        return {c.events for row, c in rows if c.multiplexes and row not in self.timers}

    def update_counters(self) -> None:
        """Call this when the counters have been refreshed."""
        for row, counter in enumerate(self.counters, 1):
            self.running[row] = counter.running

    def is_calibrated(self, timed: bool) -> bool:
        return timed in self._costs

    def get_overheads(
        self, timed_share: float, nested_ns: float = 0.0, rare: bool = False
    ) -> dict[str, Estimate]:
        """Return the overhead in each event, if the kernel timed `timed_share` of the runs.

        Other probes spend `nested_ns` inside each run.
        """
        off, on = (self._overheads[select(self._overheads)][rare] for select in (min, max))
        if not nested_ns and (off is on or timed_share in (0, 1)):
            return on if timed_share else off
        parts = {}
        for label in self.labels:
            ends = zip(off[label], on[label], strict=True)
            value, error = (a + (b - a) * timed_share for a, b in ends)
            parts[label] = Estimate(value + nested_ns * self._events_per_ns.get(label, 0.0), error)
        return parts

    def calibrate(self) -> None:
        cold = self._run_batches(runs=1, count=1)[1]
        timed = self._unprobed.is_timed()
        self._pair.set_share(0)
        unprobed_ns, skipped_ns = self._unprobed.measure_run_ns(), self._probed.measure_run_ns()
        self._pair.set_share(1)
        batches = [self._run_batches(self._probed.get_batch_size()) for _ in self._iter_cpu_types()]
        if self._unprobed.is_timed() != timed and self._costs:
            return  # another process has switched the statistics meanwhile
        history = self._history[timed]
        for label in self.labels:
            history[label].cold.extend(cold[label])
            history[label].warm.extend(value for _, means in batches for value in means[label])
        self._overheads[timed] = [
            {label: history[label].get_estimate(rare) for label in self.labels}
            for rare in (False, True)
        ]
        fixed_ns, reading_ns = skipped_ns - unprobed_ns, max(ns for ns, _ in batches) - skipped_ns
        self._costs[timed] = ProbeCosts(max(fixed_ns, 1) / 1e9, max(reading_ns, 1) / 1e9)
        if not self._events_per_ns:  # this patches code, so it is done only once
            self._events_per_ns = {TIME: 1.0} | self._measure_events(self._overheads[timed][False])

    def _iter_cpu_types(self) -> Iterator[None]:
        """Move to each kind of CPU of a hybrid machine in turn, since an event counts on one."""
        allowed = os.sched_getaffinity(0)
        cpu_sets = {
            code.cpus & allowed for c in self.counters for code in c.event.encodings if code.cpus
        }
        try:
            for cpu_set in cpu_sets - {frozenset()} or [allowed]:
                if cpu_sets:
                    os.sched_setaffinity(0, cpu_set)
                yield
        finally:
            if cpu_sets:
                os.sched_setaffinity(0, allowed)

    def _measure_events(self, baseline: dict[str, Estimate]) -> dict[str, float]:
        """Return hardware events per nanosecond of a probe, from what a second probe adds."""
        if not self.multiplexed:
            return {}
        with self._create_pair():
            means = self._run_batches(self._probed.get_batch_size())[1]
        added = {
            label: summarize_values(means[label]).value - baseline[label].value
            for label in self.labels
        }
        return {label: max(added[label], 0) / max(added[TIME], 1) for label in self.multiplexed}

    def _create_pair(self) -> FentryFexitPair:
        target = self._probed
        return FentryFexitPair(self.template, target.program, target.id, target.function_id)

    def _run_batches(self, runs: int, count: int = BATCHES) -> tuple[float, dict[str, list[float]]]:
        """Return the total nanoseconds of a run, and for each event the mean of each batch."""
        accumulators = Accumulators(self._pair.all_runs)
        accumulators.read()
        durations, means = list[int](), {label: list[float]() for label in self.labels}
        multiplexing = {counter.event.label for counter in self.counters if counter.multiplexes}
        while len(durations) < (_MAX_BATCHES if count > 1 else 1):
            durations.append(self._probed.program.run(runs))
            deltas = accumulators.read()
            sums = deltas.get_totals()
            totals = (sums["ns"], *deltas.counters[0].sum(axis=1))
            for label, total in zip(self.labels, totals, strict=True):
                # A count of 0 may mean that the event was off the PMU.
                if sums["measured"] and (total or label not in multiplexing):
                    means[label].append(float(total / sums["measured"]))
            if all(len(values) >= count for values in means.values()):
                break
        return summarize_values(durations).value, means

    def _load_template(self, shared: SharedResources, with_times: bool) -> Template:
        groups = [counter.events for counter in self.counters]
        advancing = {c.events: i for i, c in enumerate(self.counters) if c.always_advances}
        self.timed_by_progress = set(advancing.values())
        # By the row of each event that can multiplex: the counter that times its group.
        self.timers = {
            row: advancing.get(c.events, groups.index(c.events))
            for row, c in enumerate(self.counters, 1)
            if c.multiplexes and (with_times or c.events in advancing)
        }
        timing = dict.fromkeys(self.timers.values(), "BY_TIMES")
        timing |= dict.fromkeys(self.timed_by_progress, "BY_PROGRESS")
        slots = [(c.first_slot, timing.get(i, "UNTIMED")) for i, c in enumerate(self.counters)]
        return Template(shared, slots, self._probed)
