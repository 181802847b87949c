"""Derives each collection's plan from the measurements and the previous collection."""

from collections.abc import Mapping

import numpy as np

from .. import cpus
from ..collectors.base import Plan, Readings
from ..collectors.cpu_distribution import CpuDistribution, find_busiest_programs
from ..collectors.probes.collector import ProbeCollector
from ..collectors.statistics.collector import StatisticsCollector
from ..config.settings import Settings
from ..discover.cpu_state import CpuState
from ..discover.listing import Listing
from ..discover.selection import ProbePolicy
from ..model.counters import TIME
from ..model.reasons import Reason
from ..pipeline.classify import ClassifiedSamples
from ..pipeline.measurement import ActiveMeasurement
from ..pipeline.select_sources.selector import SourceSelector


class Planner:
    def __init__(
        self, measurements: Mapping[int, ActiveMeasurement], selector: SourceSelector
    ) -> None:
        self._measurements, self._selector = measurements, selector
        self._policies: dict[int, dict[int, ProbePolicy]] = {}
        self._revision, self._cpu_distribution = 0, CpuDistribution()
        # A handle stays here, because switching the kernel's statistics interrupts every CPU.
        self._handles_with_unprobed: set[int] = set()

    def update_policies(self) -> None:
        """Call this when a measurement or its selection has changed."""
        self._revision += 1
        self._policies = {handle: m.policies for handle, m in self._measurements.items()}
        self._handles_with_unprobed &= self._measurements.keys()

    def build_plan(
        self, settings: Settings, listing: Listing, cpu_state: CpuState, previous: Readings
    ) -> Plan:
        for handle in self._measurements.keys() - self._handles_with_unprobed:
            if self._has_unprobed_programs(self._measurements[handle], previous):
                self._handles_with_unprobed.add(handle)
        statistics = previous.get_reading(StatisticsCollector)
        return Plan(
            settings,
            listing,
            cpu_state,
            {handle: measurement.config for handle, measurement in self._measurements.items()},
            self._policies,
            self._revision,
            bool(self._handles_with_unprobed),
            statistics.run_rates if statistics and statistics.coverage else None,
            self._cpu_distribution.get_busiest_cpu_load,
        )

    def update_cpu_distribution(
        self, cpu_state: CpuState, readings: Readings, samples: ClassifiedSamples | None
    ) -> None:
        statistics, chains = readings.get_reading(StatisticsCollector), self._selector.chains
        online, sample_counts = np.zeros(cpus.get_slot_count()), {}
        online[list(cpu_state.generations)] = 1
        if samples and statistics and chains:
            hits = samples.hits[TIME]
            for entry in find_busiest_programs(statistics.run_rates):
                hit_cpus = hits.cpus[np.isin(hits.programs, list(chains.get(entry, ())))]
                sample_counts[entry] = np.bincount(hit_cpus, minlength=len(online)).astype(float)
        utilization = online if cpu_state.busy is None else cpu_state.busy
        self._cpu_distribution.update(sample_counts, utilization, online)

    def _has_unprobed_programs(self, measurement: ActiveMeasurement, previous: Readings) -> bool:
        """Return whether it has, or expects, a program that only statistics and samples cover."""
        config, selected = measurement.config, measurement.selected
        if config.dry_run or config.all_programs:
            return not config.dry_run
        if config.filters or config.cpus or config.per_cpu:  # Only probes can apply these.
            return False
        probes = previous.get_reading(ProbeCollector)
        reasons = probes.reasons if probes else {}
        # A measurement that has not started yet waits for its probes instead.
        tolerated = (None,) if measurement.is_enabled else (None, Reason.PENDING)
        return bool(
            measurement.blockers
            or (config.catch_new_programs and measurement.selection.unmatched)
            or (selected and ProbeCollector.name in previous and not probes)
            or any(reasons.get(program_id) not in tolerated for program_id in selected)
            or any(map(self._selector.is_only_tail_called, selected))
        )
