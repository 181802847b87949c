"""Attaches, replaces and detaches probes, as their lifecycles require."""

import logging
import time
from collections.abc import Iterator

from ...discover.host import Host
from ...model.reasons import Reason
from ...text import escape_text
from .factories import Factories
from .lifecycle import ProbeConditions, ProbeLifecycle
from .probe import Probe
from .selector import ProbeSelector
from .views import ProbeConfig

log = logging.getLogger(__name__)

_MAX_ATTACH_SECONDS, _MAX_DETACH_COUNT = 0.25, 32  # per collection, so that scrapes are not delayed
_RECONCILE_SECONDS = 0.1  # the minimum interval, unless the plan changes or there is a backlog


class ProbeAttacher:
    def __init__(
        self, probes: dict[int, Probe], selector: ProbeSelector, factories: Factories, host: Host
    ) -> None:
        self._probes, self._selector, self._factories = probes, selector, factories
        self._catalog, self.has_backlog, self._reconciled_at = host.catalog, False, 0.0
        self.starting_ids, self.ending_ids = set[int](), set[int]()  # until the next reading
        self._logged_failures: set[tuple[str, int | None]] = set()

    def reconcile_probes(self, has_plan_changed: bool) -> None:
        now = time.monotonic()
        if has_plan_changed or self.has_backlog or now > self._reconciled_at + _RECONCILE_SECONDS:
            self._reconciled_at, deadline = now, now + _MAX_ATTACH_SECONDS
            self.has_backlog = any(time.monotonic() > deadline for _ in self._change_probes())
            self.has_backlog |= len(self.ending_ids) >= _MAX_DETACH_COUNT

    def _change_probes(self) -> Iterator[None]:
        """Yield after each attempt to attach."""
        now, selector = time.clock_gettime(time.CLOCK_BOOTTIME), self._selector
        owned_ids = self._catalog.get_owned_ids() if selector.lifecycles else ()
        selector.refuse_costly_filters()
        for program_id, probe in list(self._probes.items()):
            lifecycle = selector.lifecycles.get(program_id)
            load: float | None = selector.compute_load(probe.rate, probe.factory, probe.config)
            conditions = ProbeConditions(program_id in owned_ids, load)
            if not lifecycle or lifecycle.must_detach(conditions, now):
                self.ending_ids.add(program_id)
                if len(self.ending_ids) >= _MAX_DETACH_COUNT:
                    return
            elif program_id in selector.outdated_ids and now >= lifecycle.due_at:
                self._attach_probe(lifecycle, now)
                yield
        rates = selector.plan.run_rates
        for program_id, lifecycle in selector.lifecycles.items():
            if program_id not in self._probes and now >= lifecycle.due_at:
                load = rate = None if rates is None else rates.get(program_id, 0.0)
                if rate:
                    config = ProbeConfig.from_views(selector.build_views(program_id).values())
                    factory = self._factories.get(lifecycle.policy.events)
                    load = selector.compute_load(rate, factory, config) if factory else None
                if lifecycle.may_attach(ProbeConditions(program_id in owned_ids, load), now):
                    self._attach_probe(lifecycle, now)
                    yield

    def _attach_probe(self, lifecycle: ProbeLifecycle, now: float) -> None:
        """An existing probe on the program is detached only after the new one is attached."""
        program, factories = lifecycle.program, self._factories
        views = self._selector.build_views(program.id)
        events = ProbeConfig.from_views(views.values()).events
        try:
            factories.create_missing([events], self._selector.plan.cpus.generations)
            factories.calibrate_if_due()
            probe = Probe(program, factories[events], views, factories.is_timed)
        except OSError as error:
            lifecycle.record_failure(error, now)
            self._log_failure(lifecycle, error)
            return
        old_probe, self._probes[program.id] = self._probes.get(program.id), probe
        if old_probe:
            with old_probe:
                probe.replace(old_probe)
        else:
            self.starting_ids.add(program.id)
        lifecycle.record_attach()
        self._selector.outdated_ids.discard(program.id)

    def _log_failure(self, lifecycle: ProbeLifecycle, error: OSError) -> None:
        """Warn only once for each program type and errno."""
        program = lifecycle.program
        is_expected = lifecycle.reason in (Reason.OWNER_GONE, Reason.REPLACED, Reason.PENDING)
        is_logged = (program.type, error.errno) in self._logged_failures
        self._logged_failures.add((program.type, error.errno))
        message = f"cannot probe {escape_text(program.name)} (id {program.id}): {error}"
        log.log(logging.DEBUG if is_expected or is_logged else logging.WARNING, "%s", message)
