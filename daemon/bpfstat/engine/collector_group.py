"""Calls all registered collectors alike, each under a supervisor."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import methodcaller
from typing import Any

from bpfskel.closing import Closing

from ..collectors.base import (
    ALL_PROGRAMS,
    Collector,
    CollectorContext,
    CollectorStatus,
    Demand,
    Plan,
    Readings,
)
from ..model.counters import Method
from ..pipeline.select_sources.chains import add_callers
from .budget import Budget
from .clock import Clock
from .supervisor import Supervisor


class CollectorSupervisor(Supervisor[Collector[Any]]):
    """Keeps a collector's overhead and supported events through its restarts."""

    def __init__(
        self, collector_type: type[Collector[Any]], context: CollectorContext, clock: Clock
    ) -> None:
        super().__init__(collector_type.name, partial(collector_type, context), clock)
        self.collector_type, self._last_status = collector_type, CollectorStatus()

    def get_status(self) -> CollectorStatus:
        if status := self.call(lambda collector: collector.get_status()):
            return status._replace(overhead=self._last_status.overhead + status.overhead)
        return self._last_status._replace(unavailable=self.failure_reason)

    def _close_component(self, component: Collector[Any]) -> None:
        try:
            status = component.get_status()
            overhead = self._last_status.overhead + status.overhead
            self._last_status = CollectorStatus(overhead, supported=status.supported)
        finally:
            component.close()


class CollectorGroup(Closing):
    def __init__(
        self,
        collector_types: Iterable[type[Collector[Any]]],
        context: CollectorContext,
        clock: Clock,
    ) -> None:
        self.supervisors = [CollectorSupervisor(kind, context, clock) for kind in collector_types]
        self._clock, self._get_callers = clock, context.host.attachments.get_callers
        self.budget_planned_at = clock.get_time()
        self._budget = Budget((Method.SAMPLE.value, ALL_PROGRAMS), self.budget_planned_at)

    def close(self) -> None:
        for supervisor in reversed(self.supervisors):
            supervisor.close()

    @property
    def wake_at(self) -> float:
        collectors = (supervisor.component for supervisor in self.supervisors)
        return min((collector.wake_at for collector in collectors if collector), default=math.inf)

    def wake_due_collectors(self) -> None:
        now = self._clock.get_time()
        for supervisor in self.supervisors:
            if supervisor.component and now >= supervisor.component.wake_at:
                supervisor.call(lambda collector: collector.wake())

    def prepare_snapshot(self) -> None:
        for supervisor in self.supervisors:
            supervisor.call(lambda collector: collector.prepare_snapshot())

    def read_collectors(
        self,
        plan: Plan,
        is_complete: bool,
        charge_cpu_time: Callable[[], AbstractContextManager[None]],
    ) -> Readings:
        """Start the collectors that `plan` needs, stop the others, and read them.

        The work of per-measurement collectors runs inside `charge_cpu_time()`.
        """

        def call[T](
            supervisor: CollectorSupervisor, function: Callable[[Collector[Any]], T]
        ) -> T | None:
            is_charged = supervisor.collector_type.is_per_measurement
            with charge_cpu_time() if is_charged else nullcontext():
                return supervisor.call(function)

        required_ids: set[int] = set()
        for supervisor in self.supervisors:
            if supervisor.collector_type.is_needed(plan):
                supervisor.start_if_due()
                required_ids.update(call(supervisor, methodcaller("apply_plan", plan)) or ())
            else:
                supervisor.close()
        read = methodcaller("read", None if is_complete else required_ids)
        return Readings({s.name: call(s, read) for s in self.supervisors})

    def get_statuses(self) -> dict[str, CollectorStatus]:
        return {supervisor.name: supervisor.get_status() for supervisor in self.supervisors}

    def get_failure_reason(self, name: str) -> str:
        return next((s.failure_reason for s in self.supervisors if s.name == name), "")

    def allocate_budget(self, budget: float) -> bool:
        """Give each collector its shares, and return whether any demand has surged."""
        self.budget_planned_at, has_surged = self._clock.get_time(), False
        busy_ids, costs = set[int](), dict[tuple[str, int], float]()
        for supervisor in self.supervisors:
            demand = supervisor.call(lambda collector: collector.get_demand(busy_ids)) or Demand()
            busy_ids.update(add_callers(demand.busy_programs, self._get_callers))
            costs |= {(str(supervisor.name), key): cost for key, cost in demand.costs.items()}
            has_surged |= demand.surged
        shares = self._budget.allocate_shares(costs, budget, self.budget_planned_at)
        for supervisor in self.supervisors:
            own = {key: share for (name, key), share in shares.items() if name == supervisor.name}
            supervisor.call(methodcaller("apply_shares", own))
        return has_surged
