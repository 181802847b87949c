"""The state of one client's measurement: the programs that it selects, and its totals."""

from collections.abc import Iterable, Mapping

from ..collectors.guards import get_probe_blocker
from ..config.settings import MeasurementConfig
from ..discover.attachments import Attachments
from ..discover.kernel import Kernel
from ..discover.listing import Listing
from ..discover.selection import ProbePolicy, Selection
from ..model.counters import CPU_SECONDS, CounterKey, CounterKind, Counters, add_counters
from ..model.profile import Profile
from ..model.program import Program
from ..model.reasons import Reason
from ..model.snapshot import Row
from .attribute import Attribution, RecordBuilder
from .cost_totals import CostTotals
from .profiles.recording import Recording
from .totals import CounterStore

_LIBXDP_SELF_TEST = "xdp_pass"
_ENDED_RUNS = CounterKey(CounterKind.ENDED_RUNS)  # Only a probe has this counter.


class ActiveMeasurement:
    def __init__(
        self,
        config: MeasurementConfig,
        kernel: Kernel | None,
        programs: Iterable[Program],
        attachments: Attachments,
    ) -> None:
        self._kernel, self.config = kernel, config
        self._attachments, self._labels_revision = attachments, -1
        self.is_enabled, self.enabled_seconds, self.window_lag = False, 0.0, 0.0
        self.store = _create_store(config)
        self.cost_totals, self._record_builder = CostTotals(), RecordBuilder()
        self.functions: dict[str, Counters] = {}
        self.cpu_seconds = 0.0  # of the engine's work for this measurement alone
        self.recording = Recording(config.profile_stacks) if config.profile_stacks else None
        self.change(config, programs)

    def change(self, config: MeasurementConfig, programs: Iterable[Program]) -> None:
        """Totals keep increasing, unless their grouping or their filter changes."""
        previous, self.config = self.config, config
        if config.group_by != previous.group_by:
            self.store = _create_store(config)
        self.store.forget_filters(
            [n for n, f in previous.filters.items() if config.filters.get(n) != f]
        )
        self.functions = {f.name: self.functions.get(f.name, {}) for f in config.functions}
        self.selection = Selection(config, self._attachments.get_owner)
        self.selection.update_pins()
        self.selected: dict[int, ProbePolicy] = {}
        self.blockers: dict[int, Reason] = {}  # of the selected programs that must not be probed
        self._known_owners: dict[int, str | None] = {}  # as of each program's last selection
        self._select_programs(programs)
        self.store.set_cap(config.max_programs)

    @property
    def policies(self) -> dict[int, ProbePolicy]:
        """Return the programs that are to be probed."""
        may_probe = not (self.config.dry_run or self.recording)
        program_ids = self.selected.keys() - self.blockers.keys() if may_probe else ()
        return {program_id: self.selected[program_id] for program_id in sorted(program_ids)}

    def update_selection(self, listing: Listing) -> bool:
        """Return whether the selection has changed."""
        has_changed = False
        for program in listing.removed:
            has_changed |= self.selected.pop(program.id, None) is not None
            self.blockers.pop(program.id, None)
            self._known_owners.pop(program.id, None)
        program_ids = {program.id for program in listing.added}
        revision, self._labels_revision = self._labels_revision, self._attachments.revision
        if self.selection.update_pins():
            program_ids.update(listing.programs)
        elif revision != self._labels_revision:
            get_owner = self._attachments.get_owner
            program_ids.update(i for i, old in self._known_owners.items() if get_owner(i) != old)
        return (
            self._select_programs(listing.programs[i] for i in sorted(program_ids)) or has_changed
        )

    def add_deltas(self, deltas: Mapping[int, Counters], functions: Mapping[str, Counters]) -> None:
        """While disabled, create counters without incrementing them."""
        if not self.is_enabled:
            deltas = {i: dict.fromkeys(new, 0) for i, new in deltas.items() if _ENDED_RUNS in new}
            functions = {name: dict.fromkeys(new, 0) for name, new in functions.items()}
        for program_id, increase in deltas.items():
            if program_id in self.store:
                self.store.add_deltas(program_id, increase)
        for name, increase in functions.items():
            add_counters(self.functions[name], increase)

    def add_costs(
        self,
        deltas: Mapping[int, Counters],
        process_seconds: Mapping[str, float],
        attribution: Attribution,
        elapsed_seconds: float,
    ) -> None:
        """Add the CPU time in `deltas` and that of hooks to the totals of owners and cgroups."""
        cpu_seconds = {i: new.get(CPU_SECONDS, 0.0) for i, new in deltas.items() if i in self.store}
        records = self._record_builder.build_records(cpu_seconds, attribution, elapsed_seconds)
        if not self.is_enabled:
            records, process_seconds = [], {}
        self.cost_totals.add_records(records, process_seconds, attribution, self.enabled_seconds)

    def add_duration(self, seconds: float, lag: float) -> None:
        if self.is_enabled:
            self.enabled_seconds += seconds
            self.window_lag += lag

    def build_profile(self, rows: Iterable[Row]) -> Profile | None:
        if not self.recording:
            return None
        return self.recording.build_profile(rows, bool(self.config.rules), self.selection.is_hidden)

    def _select_programs(self, programs: Iterable[Program]) -> bool:
        has_changed = False
        for program in (program for program in programs if not program.own):
            if self.selection.uses_owners:
                self._known_owners[program.id] = self._attachments.get_owner(program.id)
            if self.recording and self.selection.is_hidden(program):
                self.recording.hide_program(program.id)
            policy = self.selection.get_policy(program) if self.config.rules else None
            has_changed |= policy != self.selected.pop(program.id, None)
            self.blockers.pop(program.id, None)
            if policy:
                self.selected[program.id] = policy
                if reason := self._get_blocker(program, policy):
                    self.blockers[program.id] = reason
            if policy or self.config.all_programs:
                self.store.add_program(program, exempt=bool(policy and policy.named))
        return has_changed

    def _get_blocker(self, program: Program, policy: ProbePolicy) -> Reason | None:
        if self.selection.forbids(program):
            return Reason.EXCLUDED
        if blocker := get_probe_blocker(program, self._kernel):
            return blocker
        is_self_test = program.name == _LIBXDP_SELF_TEST and not policy.named
        return Reason.LIBXDP_SELF_TEST if is_self_test and not self.config.dry_run else None


def _create_store(config: MeasurementConfig) -> CounterStore:
    return CounterStore(config.group_by == "name", config.max_programs, config.retention)
