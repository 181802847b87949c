"""Runs the pipeline's stages on one collection's readings, and supervises the optional ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from ..collectors.base import Plan, ProgramCounters, Readings
from ..collectors.functions import FunctionCollector, FunctionReading
from ..collectors.probes.collector import ProbeCollector
from ..collectors.processes import ProcessCollector
from ..collectors.samples.collector import SampleCollector
from ..collectors.statistics.collector import StatisticsCollector
from ..discover.host import Host
from ..model.counters import Counters
from ..pipeline.attribute import Attribution, Attributor
from ..pipeline.classify import ClassifiedSamples, SampleClassifier
from ..pipeline.measurement import ActiveMeasurement
from ..pipeline.profiles.profiler import Profiler
from ..pipeline.select_sources.selector import SourceSelector
from ..rate_limiter import CpuRateLimiter
from .clock import Clock
from .supervisor import Supervisor


class StageRunner:
    def __init__(
        self, measurements: Mapping[int, ActiveMeasurement], host: Host, clock: Clock
    ) -> None:
        self._measurements, self._clock = measurements, clock
        rate_limiter = CpuRateLimiter(clock=clock.get_time, cpu_clock=clock.get_cpu_time)
        create_attributor = partial(Attributor, host.attachments, host.cgroups, rate_limiter)
        self.classifier = Supervisor("classification", SampleClassifier, clock)
        self.selector = SourceSelector(host.attachments)
        self._attributor = Supervisor("attribution", create_attributor, clock)
        self._profiler = Supervisor("profiler", Profiler, clock)
        self.supervisors = self.classifier, self._attributor, self._profiler
        self._ran_at, self._window_lag = clock.get_time(), 0.0
        self.samples: ClassifiedSamples | None = None
        self.attribution: Attribution | None = None

    def run_stages(self, plan: Plan, readings: Readings, sampler_failure: str) -> None:
        now = self._clock.get_time()
        elapsed_seconds, self._ran_at = now - self._ran_at, now
        self.samples = None
        if reading := readings.get_reading(SampleCollector):
            self.samples = self.classifier.run(lambda stage: stage.classify_samples(reading))
        self.selector.update_readings(
            plan.listing,
            self.samples,
            readings.get_reading(StatisticsCollector),
            readings.get_reading(ProbeCollector),
            [reading for reading in readings.values() if isinstance(reading, ProgramCounters)],
        )
        deltas = self._add_totals(readings, elapsed_seconds)
        self.attribution = None
        if plan.needs_cost_totals:
            self.attribution = self._attributor.run(
                lambda stage: self._attribute(stage, plan, readings, deltas, elapsed_seconds)
            )
        gap = sampler_failure or self.classifier.failure_reason
        self._record_profiles(plan, elapsed_seconds, gap)

    @contextmanager
    def charge_cpu_time(self, weights: Mapping[ActiveMeasurement, int]) -> Iterator[None]:
        """Divide the block's CPU time among measurements in proportion to `weights`."""
        started_at = self._clock.get_cpu_time()
        yield
        seconds, total_weight = self._clock.get_cpu_time() - started_at, sum(weights.values())
        for measurement, weight in weights.items():
            measurement.cpu_seconds += seconds * weight / max(total_weight, 1)

    def _add_totals(
        self, readings: Readings, elapsed_seconds: float
    ) -> dict[ActiveMeasurement, dict[int, Counters]]:
        statistics = readings.get_reading(StatisticsCollector)
        previous_lag, self._window_lag = self._window_lag, statistics.lag if statistics else 0.0
        timed = (readings.get_reading(FunctionCollector) or FunctionReading()).counters
        deltas = {}
        for handle, measurement in self._measurements.items():
            with self.charge_cpu_time({measurement: 1}):
                deltas[measurement] = self.selector.get_deltas(handle, measurement.config.raw)
                functions = {name: new for (owner, name), new in timed.items() if owner == handle}
                measurement.add_deltas(deltas[measurement], functions)
                measurement.add_duration(elapsed_seconds, self._window_lag - previous_lag)
        return deltas

    def _attribute(
        self,
        attributor: Attributor,
        plan: Plan,
        readings: Readings,
        deltas: Mapping[ActiveMeasurement, dict[int, Counters]],
        elapsed_seconds: float,
    ) -> Attribution:
        statistics = readings.get_reading(StatisticsCollector)
        run_rates = statistics.run_rates if statistics else {}
        attribution = attributor.attribute_samples(plan.listing, self.samples, run_rates)
        process_seconds = readings.get_reading(ProcessCollector) or {}
        for measurement, increases in deltas.items():
            if measurement.config.has_totals:
                with self.charge_cpu_time({measurement: 1}):
                    measurement.add_costs(increases, process_seconds, attribution, elapsed_seconds)
        return attribution

    def _record_profiles(self, plan: Plan, elapsed_seconds: float, gap: str) -> None:
        measurements = self._measurements.values()
        recordings = {m: m.recording for m in measurements if m.recording and m.is_enabled}
        inputs = plan.listing, self.samples, self.attribution, elapsed_seconds, gap
        with self.charge_cpu_time(dict.fromkeys(recordings, 1)):
            self._profiler.run(lambda profiler: profiler.record(measurements, *inputs))
        for recording in recordings.values() if self._profiler.failure_reason else ():
            recording.add({}, elapsed_seconds, self._profiler.failure_reason)
