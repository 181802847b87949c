"""Runs collections for any number of measurements, and gives each its snapshots."""

import itertools
import logging
import math
import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from bpfskel.closing import Closing

from ..collectors.base import Collector, CollectorContext, Readings
from ..collectors.probes.collector import ProbeCollector
from ..config.settings import UNLIMITED, MeasurementConfig, Settings
from ..discover.cpu_state import CpuState
from ..discover.listing import Listing
from ..errors import RESOURCE_ERRNOS
from ..model.counters import Method
from ..model.metrics import INTERNAL_ERRORS, Series
from ..model.snapshot import ProgramStatus, Snapshot
from ..pipeline.measurement import ActiveMeasurement
from ..pipeline.select_sources.statuses import StatusBuilder
from ..pipeline.snapshot import CollectionResult, build_snapshot
from .clock import Clock
from .collector_group import CollectorGroup
from .limits import check_limits
from .planner import Planner
from .scheduler import POLL_SECONDS, Scheduler
from .stages import StageRunner
from .supervisor import Supervisor

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGWINCH)
_SEARCH_SLICE_SECONDS = 0.03


class Engine(Closing):
    """Collects synchronously; call `wait()` regularly from the main thread."""

    def __init__(
        self,
        settings: Settings,
        context: CollectorContext,
        collector_types: Iterable[type[Collector[Any]]],
        clock: Clock,
    ) -> None:
        self._settings, self._host, self._clock = settings, context.host, clock
        self._handles, self._measurements = itertools.count(), dict[int, ActiveMeasurement]()
        self._scheduler = Scheduler(self._host.load_events_fd, clock)
        self._collectors = CollectorGroup(collector_types, context, clock)
        self._stages = StageRunner(self._measurements, self._host, clock)
        self._planner = Planner(self._measurements, self._stages.selector)
        self._searches = [
            Supervisor(f"search_{name}", partial(partial, task), clock)
            for name, task in self._host.attachments.tasks.items()
        ]
        self._readings, self._lacks_resources = Readings(), False
        self._snapshot_times = clock.get_time(), 0.0  # the start and duration of its collection
        # The first collection finds all programs.
        empty_state = Listing({}, {}), CpuState({}, None, 0)
        self._plan = self._planner.build_plan(settings, *empty_state, self._readings)

    def close(self) -> None:
        self._collectors.close()

    def add(self, config: MeasurementConfig, enabled: bool = True) -> int:
        """Start a measurement, and return its handle."""
        check_limits([*(other.config for other in self._measurements.values()), config])
        handle, programs = next(self._handles), self._plan.listing.programs.values()
        self._measurements[handle] = ActiveMeasurement(
            config, self._host.kernel, programs, self._host.attachments
        )
        self._apply_changes()
        for supervisor in self._collectors.supervisors:
            supervisor.retry_now()
        self.enable(handle, enabled)
        return handle

    def change(
        self, handle: int, config: MeasurementConfig, settings: Settings | None = None
    ) -> None:
        """Change a measurement, and perhaps the settings. If this raises, nothing has changed."""
        check_limits([m.config if h != handle else config for h, m in self._measurements.items()])
        settings = settings or self._settings
        _ = settings.skipped_cpus  # Reading them can fail.
        self.collect()
        self._settings = settings
        self._measurements[handle].change(config, self._plan.listing.programs.values())
        self._apply_changes()
        self.collect()

    def remove(self, handle: int) -> None:
        del self._measurements[handle]
        self._apply_changes()
        self.collect()

    def enable(self, handle: int, enabled: bool) -> None:
        """Start or stop counting, from this moment."""
        self.collect()
        self._measurements[handle].is_enabled = enabled

    def wait(self, until: float = math.inf, wake_on: Collection[int] = ()) -> list[int]:
        """Work until `until`, a collection, or input on `wake_on`. Return the readable ones."""
        while True:
            poll_at = self._collectors.budget_planned_at + POLL_SECONDS
            wake_at = min(poll_at, self._collectors.wake_at)
            ready = self._scheduler.sleep(min(until, self._get_due_time(), wake_at), wake_on)
            now, has_surged = self._clock.get_time(), False
            self._collectors.wake_due_collectors()
            # The caller comes first, unless constant input has delayed the engine's own work.
            scheduled_at = min(poll_at, self._scheduler.get_due_time(self._settings.interval))
            if (ready or now >= until) and now < scheduled_at + POLL_SECONDS:
                return ready
            if wake_at <= now < self._get_due_time():
                has_surged = self._collectors.allocate_budget(self._settings.budget)
            if (has_surged and self._settings.budget < UNLIMITED) or now >= self._get_due_time():
                self._run_collection(is_complete=False)
                return ready

    def collect(self) -> None:
        """Bring all counters up to date."""
        self._run_collection(is_complete=True)

    def find_labels(self) -> None:
        """Finish the searches for callers and labels now, instead of in slices."""
        self._run_searches(math.inf)
        if any(measurement.selection.uses_owners for measurement in self._measurements.values()):
            self.collect()

    def take_snapshot(self, handle: int) -> Snapshot:
        """Return a measurement's counters as of the last call of `collect`, or later."""
        statuses = self._collectors.get_statuses()
        if reason := self._stages.classifier.failure_reason:
            statuses[Method.SAMPLE] = statuses[Method.SAMPLE]._replace(unavailable=reason)
        supervisors: Iterable[Supervisor[Any]] = itertools.chain(
            self._collectors.supervisors, self._stages.supervisors, self._searches
        )
        errors = [Series(INTERNAL_ERRORS, s.internal_error_count, (s.name,)) for s in supervisors]
        collection = CollectionResult(
            self._plan,
            self._readings,
            statuses,
            self._stages.attribution,
            errors,
            *self._snapshot_times,
        )
        return build_snapshot(self._get_status_builder(handle), collection)

    def get_cpu_seconds(self, handle: int) -> float:
        """Return the CPU time that collections have spent on this measurement so far."""
        return self._measurements[handle].cpu_seconds

    def _get_due_time(self) -> float:
        probes = self._readings.get_reading(ProbeCollector)
        if probes and probes.has_backlog and not self._lacks_resources:
            return -math.inf
        return self._scheduler.get_due_time(self._settings.interval)

    def _get_status_builder(self, handle: int) -> StatusBuilder:
        return StatusBuilder(
            handle,
            self._measurements[handle],
            self._stages.selector,
            self._host.attachments,
            self._readings.get_reading(ProbeCollector),
            self._collectors.get_failure_reason(Method.PROBE),
        )

    def _apply_changes(self) -> None:
        self._planner.update_policies()
        self._host.attachments.find_labels = any(
            measurement.config.labels or measurement.selection.uses_owners
            for measurement in self._measurements.values()
        )

    def _run_collection(self, is_complete: bool) -> None:
        with self._scheduler.track_collection(), block_signals():
            if not (state := self._discover_state()):
                return
            listing, cpu_state = state
            if is_complete:
                self._collectors.prepare_snapshot()
            # An unloaded program's row keeps its status from before this collection.
            last_statuses = [
                (measurement, self._get_status_builder(handle).build_status(program))
                for handle, measurement in self._measurements.items()
                for program in listing.removed
                if program.id in measurement.store
            ]
            self._update_selections(listing)
            self._plan = self._planner.build_plan(self._settings, *state, self._readings)
            self._read_collectors(is_complete)
            sampler_failure = self._collectors.get_failure_reason(Method.SAMPLE)
            self._stages.run_stages(self._plan, self._readings, sampler_failure)
            self._planner.update_cpu_distribution(cpu_state, self._readings, self._stages.samples)
            self._retire_programs(listing, last_statuses)
            if is_complete:
                started_at = self._scheduler.collected_at
                self._snapshot_times = started_at, self._clock.get_time() - started_at
            self._collectors.allocate_budget(self._settings.budget)
            self._run_searches(_SEARCH_SLICE_SECONDS)

    def _discover_state(self) -> tuple[Listing, CpuState] | None:
        """Return None without descriptors or memory. The kernel keeps counting meanwhile."""
        try:
            state = self._host.read_state(self._settings.skipped_cpus)
        except OSError as error:
            if error.errno not in RESOURCE_ERRNOS:
                raise
            if not self._lacks_resources:
                log.warning("cannot collect for now: %s", error.strerror)
            state = None
        self._lacks_resources = state is None
        return state

    def _update_selections(self, listing: Listing) -> None:
        self._host.attachments.track(listing.added, ())
        has_changed = False
        for measurement in self._measurements.values():
            with self._stages.charge_cpu_time({measurement: 1}):
                has_changed |= measurement.update_selection(listing)
        if has_changed:
            self._apply_changes()

    def _read_collectors(self, is_complete: bool) -> None:
        weights = {m: len(self._plan.policies[handle]) for handle, m in self._measurements.items()}
        charge_cpu_time = partial(self._stages.charge_cpu_time, weights)
        self._readings = self._collectors.read_collectors(self._plan, is_complete, charge_cpu_time)

    def _retire_programs(
        self, listing: Listing, last_statuses: Iterable[tuple[ActiveMeasurement, ProgramStatus]]
    ) -> None:
        now = self._clock.get_time()
        for measurement, status in last_statuses:
            measurement.store.retire_program(status, now)
        for measurement in self._measurements.values():
            measurement.store.evict_expired_rows(now)
        if listing.removed:
            self._host.attachments.track((), listing.removed)
            self._stages.selector.forget_programs({program.id for program in listing.removed})

    def _run_searches(self, max_seconds: float) -> None:
        for search in self._searches:
            search.run(lambda task: task(self._plan.listing.programs, max_seconds))


@contextmanager
def block_signals() -> Iterator[None]:
    """A pending signal makes the verifier give up, which would look like a refusal."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
