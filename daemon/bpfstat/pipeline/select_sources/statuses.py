"""Completes a program's status for one measurement: its labels, and why it has no probe."""

from typing import NamedTuple

from ...collectors.probes.collector import ProbeReading
from ...discover.attachments import Attachments
from ...model.counters import Method
from ...model.program import Program
from ...model.reasons import Reason
from ...model.snapshot import ProgramStatus
from ..measurement import ActiveMeasurement
from .selector import SourceSelector


class StatusBuilder(NamedTuple):
    """Describes programs as of the last collection."""

    handle: int
    measurement: ActiveMeasurement
    selector: SourceSelector
    attachments: Attachments
    probes: ProbeReading | None
    probe_failure: str  # why the probe collector is not running

    def build_status(self, program: Program) -> ProgramStatus:
        config, is_selected = self.measurement.config, program.id in self.measurement.selected
        status = self.selector.get_status(program, self.handle, config.raw)
        owner, attached_to = self.attachments.get_labels(program.id)
        needs_probe = is_selected and not self.measurement.recording
        filters = config.filters if is_selected and status.sources.runs is Method.PROBE else {}
        return status._replace(
            selected=is_selected,
            unprobed=self._get_unprobed_reason(program.id) if needs_probe else None,
            owner=owner,
            attached_to=attached_to,
            refused_filters=frozenset(
                n for n in filters if not filters[n].applies_to(program.type)
            ),
        )

    def _get_unprobed_reason(self, program_id: int) -> Reason | None:
        if self.selector.is_only_tail_called(program_id):
            return Reason.TAIL_CALLED
        blocker, probes = self.measurement.blockers.get(program_id), self.probes
        if blocker in (Reason.NO_BTF, Reason.NOT_JITED, Reason.EXCLUDED):
            return blocker
        if not probes:
            is_reason = self.probe_failure in Reason
            return Reason(self.probe_failure) if is_reason else Reason.ATTACH_FAILED
        if blocker:
            return blocker
        if self.measurement.config.dry_run:
            return (
                Reason.REPLACED if program_id in self.attachments.get_replaced_programs() else None
            )
        if (program_id, self.handle) in probes.over_budget:
            return Reason.OVER_BUDGET
        # The probe may await its replacement only because of another measurement.
        state = probes.states.get(program_id, {}).get(self.handle)
        reason = probes.reasons.get(program_id)
        if state and reason is not Reason.OWNER_GONE:
            return None if state.is_complete else reason or Reason.PROBE_FULL
        is_final = reason is Reason.TOO_HOT and self.measurement.config.is_client
        return Reason.OVER_BUDGET if is_final else reason
