"""Decides which programs need a probe, and with which views."""

from collections.abc import Mapping

from ...discover.selection import ProbePolicy
from ...model.reasons import Reason
from ..base import Plan
from .factory import ProbeFactory
from .lifecycle import ProbeLifecycle
from .probe import Probe
from .views import ProbeConfig, ProbeView


class ProbeSelector:
    plan: Plan  # the collector sets it before any call

    def __init__(self, probes: Mapping[int, Probe]) -> None:
        self._probes = probes
        self.lifecycles: dict[int, ProbeLifecycle] = {}
        self.outdated_ids: set[int] = set()  # their probes' configs differ from the views'
        self.over_budget = frozenset[tuple[int, int]]()  # program ids with measurement handles

    def apply_policies(self) -> None:
        merged: dict[int, ProbePolicy] = {}
        for policies in self.plan.policies.values():
            for program_id, policy in policies.items():
                flags = zip(policy[1:], merged.get(program_id, policy)[1:], strict=True)
                merged[program_id] = ProbePolicy(policy.events, *map(any, flags))
        previous, programs = self.lifecycles, self.plan.listing.programs
        self.lifecycles = {
            program_id: previous[program_id]
            if program_id in previous and previous[program_id].policy == policy
            else ProbeLifecycle(programs[program_id], policy)
            for program_id, policy in merged.items()
        }
        selected, self.outdated_ids = self.plan.policies, set()
        self.over_budget -= {(i, h) for i, h in self.over_budget if i not in selected.get(h, ())}
        for program_id, probe in self._probes.items():
            probe.set_views(views := self.build_views(program_id))
            if lifecycle := self.lifecycles.get(program_id):
                if ProbeConfig.from_views(views.values()) == probe.config:
                    lifecycle.record_attach()
                else:
                    self.outdated_ids.add(program_id)
                    lifecycle.reason, lifecycle.due_at = Reason.PENDING, 0.0

    def build_views(self, program_id: int) -> dict[int, ProbeView]:
        program = self.plan.listing.programs[program_id]
        policy_by_handle = {
            handle: policies.get(program_id)
            for handle, policies in self.plan.policies.items()
            if (program_id, handle) not in self.over_budget
        }
        return {
            handle: ProbeView.create(measurement, policy_by_handle.get(handle), program)
            for handle, measurement in self.plan.measurements.items()
        }

    def refuse_costly_filters(self) -> None:
        """A client's filter must not take a probe over the budget, which all measurements share."""
        plan, refused = self.plan, set[tuple[int, int]]()
        for handle in (h for h, measurement in plan.measurements.items() if measurement.is_client):
            for program_id in plan.policies[handle].keys() & self._probes.keys():
                probe, is_outdated = self._probes[program_id], program_id in self.outdated_ids
                if is_outdated or self.compute_load(probe.rate, probe.factory, probe.config) > 1:
                    views = self.build_views(program_id)
                    config = ProbeConfig.from_views(views.values())
                    del views[handle]
                    adds_filter = config.filters > ProbeConfig.from_views(views.values()).filters
                    if adds_filter and self.compute_load(probe.rate, probe.factory, config) > 1:
                        refused.add((program_id, handle))
        if refused - self.over_budget:
            self.over_budget |= refused
            self.apply_policies()

    def compute_load(self, rate: float, factory: ProbeFactory, config: ProbeConfig) -> float:
        """Return the share of the budget. Each filter costs about as much as the trampoline."""
        return rate * factory.get_costs().fixed * (1 + config.filters) / self.plan.settings.budget
