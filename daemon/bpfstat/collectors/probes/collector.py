"""Keeps a probe on each selected program that can have one, and reads the probes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...model.counters import Counters, Method
from ...model.reasons import Reason
from ..base import Collector, CollectorContext, CollectorStatus, Demand, Plan
from .attacher import ProbeAttacher
from .factories import Factories
from .poller import ProbePoller
from .probe import Probe
from .reader import ProbeReader
from .selector import ProbeSelector
from .views import ProbeState


class ProbeReading(NamedTuple):
    """The mappings are by program id, and then by measurement handle."""

    counters: Mapping[int, Mapping[int, Counters]] = {}
    counted: Collection[int] = ()  # the programs whose runs since the last reading a probe counts
    states: Mapping[int, Mapping[int, ProbeState]] = {}
    reasons: Mapping[int, Reason] = {}  # why a program lacks the requested probe
    nested_probe_seconds: Mapping[int, float] = {}  # probe overhead inside unprobed programs
    over_budget: Collection[tuple[int, int]] = ()  # program ids with refused measurement handles
    has_backlog: bool = False  # more probes are to be attached or detached


class ProbeCollector(Collector[ProbeReading]):
    """A probe starts and ends within `read`, right after the kernel's statistics were read."""

    name = Method.PROBE
    is_per_measurement = True

    def __init__(self, context: CollectorContext) -> None:
        self._empty, self._factories = context.empty_program, Factories(context.host.kernel)
        self._probes: dict[int, Probe] = {}  # by program id; shared with the four objects below
        self._selector, self._reader = ProbeSelector(self._probes), ProbeReader(self._probes)
        self._attacher = ProbeAttacher(self._probes, self._selector, self._factories, context.host)
        self._poller = ProbePoller(self._probes, self._factories, context.host)
        self._revision, self._may_defer = -1, False

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].close()
        self._factories.close()

    def apply_plan(self, plan: Plan) -> Collection[int]:
        self._selector.plan, factories = plan, self._factories
        self._may_defer = factories.refresh(plan.cpus.generations)
        if has_changed := plan.revision != self._revision:
            factories.apply_plan(plan, has_probes=bool(self._probes))
            self._selector.apply_policies()
            self._revision = plan.revision
        if factories:
            factories.is_timed = self._empty.is_timed()
            factories.calibrate_if_due()
        self._poller.poll_all()
        self._attacher.reconcile_probes(has_changed)
        return self._attacher.starting_ids | self._attacher.ending_ids

    def read(self, required: Collection[int] | None) -> ProbeReading:
        probes, attacher, reader = self._probes, self._attacher, self._reader
        starting_ids, ending_ids = attacher.starting_ids, attacher.ending_ids
        counted_ids = frozenset(probes.keys() - starting_ids)
        reasons = {i: lifecycle.reason for i, lifecycle in self._selector.lifecycles.items()}
        counters = reader.read_starting_and_ending(starting_ids, ending_ids, reasons)
        attacher.starting_ids, attacher.ending_ids = set(), set()
        reader.read_other_probes(counters, may_defer=required is not None and self._may_defer)
        if not attacher.has_backlog:
            self._factories.close_unused(probe.config.events for probe in probes.values())
        nested_seconds = dict(self._poller.nested_seconds)
        self._poller.nested_seconds.clear()
        return ProbeReading(
            counters,
            counted_ids,
            reader.final_states | {i: probe.states for i, probe in probes.items()},
            {program_id: reason for program_id, reason in reasons.items() if reason},
            nested_seconds,
            self._selector.over_budget,
            attacher.has_backlog,
        )

    def get_demand(self, busy_programs: Collection[int]) -> Demand:
        self._factories.encoder.refresh()
        self._poller.poll_if_due(busy_programs)
        return Demand({i: p.rate * p.factory.get_costs().reading for i, p in self._probes.items()})

    def apply_shares(self, shares: Mapping[int, float]) -> None:
        for program_id, share in shares.items():
            self._probes[program_id].set_share(share)

    def get_status(self) -> CollectorStatus:
        factories, timed_share = self._factories.values(), float(self._factories.is_timed)
        overheads = (factory.get_overheads(timed_share) for factory in factories)
        return CollectorStatus(
            self._poller.overhead_seconds,
            subtracted={event: part for parts in overheads for event, part in parts.items()},
            supported=dict(self._factories.supported),
            run_cost=max((sum(factory.get_costs()) for factory in factories), default=0.0),
        )
