"""All measured state at one instant, and the only input of every output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .costs import Costs
from .counters import CounterKey, Method
from .labels import get_common_label
from .maps import MapReport
from .metrics import Series
from .profile import Profile
from .program import Program
from .reasons import Reason


class Estimate(NamedTuple):
    value: float
    error: float


class Sources(NamedTuple):
    """Which methods supply a program's counters."""

    runs: Method | None  # and run time; from a probe, events and durations too
    cpu: Method | None

    @property
    def best(self) -> Method | None:
        return self.runs or self.cpu


class ProgramStatus(NamedTuple):
    """How one program is being measured."""

    program: Program
    sources: Sources
    selected: bool = False
    unprobed: Reason | None = None
    owner: str = ""
    attached_to: str = ""
    coverage: Mapping[str, float] = {}  # by event
    subtracted: Mapping[str, Estimate] = {}  # from each run, by event; time is in nanoseconds
    refused_filters: frozenset[str] = frozenset()  # need a task context, which it lacks
    callers: frozenset[int] = frozenset()  # the programs that tail-call it, or that it extends
    events: tuple[str, ...] = ()  # the events that its probe reads, including `TIME`
    runs_absent: str = ""  # why its runs currently cannot be estimated
    runs_lag: bool = False  # its runs trail the snapshot by `Snapshot.window_lag`
    counts_misses: bool = False  # the kernel counts the runs that it skips
    loaded: bool = True  # an unloaded program keeps its row for a while


class Identity(NamedTuple):
    id: int | None  # None where programs are merged
    name: str
    type: str


REMAINDER = Identity(None, "(other)", "")  # the sum of the programs over the cap


class Row(NamedTuple):
    """One program, or all that share a name, with the totals since it was first seen."""

    identity: Identity
    members: tuple[ProgramStatus, ...]
    counters: Mapping[CounterKey, float]
    below_resolution: bool = False  # the time per run is within the subtracted overhead's error
    frozen: Mapping[CounterKey, float] = {}  # the totals that no method currently updates
    estimated: frozenset[str] = frozenset()  # of "runs", `TIME`, `CPU` and the events

    @property
    def totals(self) -> dict[CounterKey, float]:
        return {**self.frozen, **self.counters}

    @property
    def loaded(self) -> list[ProgramStatus]:
        return [member for member in self.members if member.loaded]

    @property
    def method(self) -> Method | None:
        in_use = {member.sources.best for member in self.members}
        if len(in_use) == 1:
            return in_use.pop()
        return next((method for method in Method if method in in_use), None)

    @property
    def tag(self) -> str:
        return get_common_label({member.program.tag for member in self.members})

    @property
    def owner(self) -> str:
        return get_common_label({member.owner for member in self.members})

    @property
    def attached_to(self) -> str:
        return get_common_label({member.attached_to for member in self.members})

    @property
    def unprobed(self) -> list[Reason]:
        return sorted({member.unprobed for member in self.loaded if member.unprobed})

    @property
    def runs_absent(self) -> list[str]:
        return sorted({member.runs_absent for member in self.loaded} - {""})

    @property
    def memory(self) -> int:
        return sum(member.program.memory for member in self.loaded)

    @property
    def coverage(self) -> dict[str, float]:
        """The minimum coverage among the loaded members, by event."""
        minimum: dict[str, float] = {}
        for member in self.loaded:
            for event, fraction in member.coverage.items():
                minimum[event] = min(fraction, minimum.get(event, 1.0))
        return minimum

    @property
    def cpu_includes_callees(self) -> bool:
        return any(
            member.sources.cpu in (Method.PROBE, Method.KERNEL) and member.program.program_arrays
            for member in self.members
        )


@dataclass(frozen=True)
class Snapshot:
    taken_at: float = 0.0  # by the monotonic clock
    rows: tuple[Row, ...] = ()
    # A function that is not timed has no counters.
    functions: Mapping[str, Mapping[CounterKey, float]] = field(default_factory=dict)
    function_errors: Mapping[str, str] = field(default_factory=dict)  # why one is not timed
    unmatched: tuple[str, ...] = ()  # the selectors that have matched no program so far
    missing_cgroups: tuple[str, ...] = ()  # named by filters, but currently nonexistent
    programs_over_cap: int = 0
    supported: Mapping[str, bool] = field(default_factory=dict)  # by event
    series: tuple[Series, ...] = ()  # exported unchanged
    overhead: Mapping[Method, float] = field(default_factory=dict)  # seconds
    run_costs: Mapping[Method, float] = field(default_factory=dict)  # seconds added to a run
    subtracted: Mapping[tuple[Method, str], Estimate] = field(default_factory=dict)
    unavailable: Mapping[Method, str] = field(default_factory=dict)  # the reason
    maps: MapReport | None = None
    maps_unavailable: str = ""  # the reason
    online_cpus: int = 0
    skipped_cpus: int = 0
    budget: float = 0.0
    collection_seconds: float = 0.0
    enabled_seconds: float = 0.0
    window_lag: float = 0.0  # seconds by which the kernel statistics' windows trail `taken_at`
    costs: Costs = field(default_factory=Costs)
    profile: Profile | None = None  # if the measurement requests one
