"""A measurement's running totals, one set for each row."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from ..model.counters import (
    CPU_SECONDS,
    RUN_SECONDS,
    TIMED_RUNS,
    CounterKey,
    Counters,
    add_counters,
)
from ..model.program import Program
from ..model.snapshot import REMAINDER, Identity, ProgramStatus, Row
from .select_sources.rows import build_row
from .top_n import CostRanking

# A name's totals outlast its programs by this many seconds, so that they continue after a reload.
NAME_RETENTION = 900

_RANKING_SECONDS = 2.0


@dataclass(slots=True)
class _RowTotals:
    members: set[int] = field(default_factory=set)
    totals: Counters = field(default_factory=dict)
    latest: Mapping[CounterKey, float] = field(default_factory=dict)  # the last deltas with runs
    unloaded: ProgramStatus | None = None  # the member that left last


class CounterStore:
    """Methods add deltas, so a total neither falls nor jumps when the method changes."""

    def __init__(self, by_name: bool, cap: int, retention: float) -> None:
        self._by_name, self.cap = by_name, cap
        self._retention = max(retention, NAME_RETENTION * by_name)
        self._rows: dict[Identity, _RowTotals] = {}
        self._identities: dict[int, Identity] = {}  # each program's own, with a row or without
        self._exempt_ids: set[int] = set()
        self._emptied_at: dict[Identity, float] = {}  # oldest first
        self._ranking = CostRanking[Identity]()
        self._ranked_at = -math.inf

    def __contains__(self, program_id: int) -> bool:
        return program_id in self._identities

    @property
    def programs_over_cap(self) -> int:
        return len(self._rows[REMAINDER].members) if REMAINDER in self._rows else 0

    def add_program(self, program: Program, exempt: bool = False) -> None:
        """Start a program's totals, or update them. An `exempt` one has a row even past the cap."""
        identity = Identity(None if self._by_name else program.id, program.name, program.type)
        self._identities[program.id] = identity
        (self._exempt_ids.add if exempt else self._exempt_ids.discard)(program.id)
        if identity not in self._rows and (exempt or self._reclaim_rows(1)):
            self._add_row(identity)
        self._get_row(program.id).members.add(program.id)
        self._emptied_at.pop(identity, None)

    def retire_program(self, last: ProgramStatus, now: float) -> None:
        row = self._get_row(last.program.id)
        row.members.remove(last.program.id)
        identity = self._identities.pop(last.program.id)
        self._exempt_ids.discard(last.program.id)
        if identity not in self._rows:
            self._ranking.remove_item(identity)
        elif not row.members:
            row.unloaded, self._emptied_at[identity] = last._replace(loaded=False), now
            is_retained = self._by_name or self._retention == math.inf or any(row.totals.values())
            if not is_retained:
                self._remove_row(identity)

    def add_deltas(self, program_id: int, deltas: Mapping[CounterKey, float]) -> None:
        row, identity = self._get_row(program_id), self._identities[program_id]
        add_counters(row.totals, deltas)
        if deltas.get(TIMED_RUNS):
            row.latest = deltas
        cost = deltas.get(CPU_SECONDS, 0.0) + deltas.get(RUN_SECONDS, 0.0)
        self._ranking.add_cost(identity, cost)

    def evict_expired_rows(self, now: float) -> None:
        """Drop the rows whose retention has expired, and give rows to expensive programs."""
        while self._emptied_at and now - next(iter(self._emptied_at.values())) >= self._retention:
            self._remove_row(next(iter(self._emptied_at)))
        self._ranking.decay_costs(now)
        is_due = self._row_count < self.cap or now > self._ranked_at + _RANKING_SECONDS
        if is_due and (self.programs_over_cap or self._row_count > self.cap):
            self._ranked_at = now
            self._apply_cap()

    def set_cap(self, cap: int) -> None:
        self.cap = cap
        self._apply_cap()

    def forget_filters(self, names: Collection[str]) -> None:
        for row in self._rows.values() if names else ():
            row.totals = {key: n for key, n in row.totals.items() if key.filter not in names}

    def build_rows(self, get_status: Callable[[int], ProgramStatus]) -> tuple[Row, ...]:
        rows = []
        for identity, row in self._rows.items():
            members = tuple(map(get_status, sorted(row.members)))
            members = members or ((row.unloaded,) if row.unloaded else ())
            rows.append(build_row(identity, members, row.totals, row.latest))
        return tuple(rows)

    def _apply_cap(self) -> None:
        """Give rows to the most expensive programs. Rows without a program are evicted first."""
        remainder = self._rows.get(REMAINDER, _RowTotals()).members
        challengers = dict.fromkeys(self._identities[i] for i in sorted(remainder))
        self._reclaim_rows(len(challengers))
        exempt = {self._identities[i] for i in self._exempt_ids}
        incumbents = [key for key in self._rows if key not in exempt and key != REMAINDER]
        top = self._ranking.select_top(self.cap - len(exempt), incumbents, challengers)
        for identity in (key for key in incumbents if key not in top):
            members = self._rows.pop(identity).members
            self._rows.setdefault(REMAINDER, _RowTotals()).members |= members
        for identity in (key for key in challengers if key in top):
            self._add_row(identity)

    def _get_row(self, program_id: int) -> _RowTotals:
        row = self._rows.get(self._identities[program_id])
        return row or self._rows.setdefault(REMAINDER, _RowTotals())

    def _add_row(self, identity: Identity) -> None:
        remainder = self._rows[REMAINDER].members if REMAINDER in self._rows else set()
        candidates = remainder if identity.id is None else remainder & {identity.id}
        members = {i for i in candidates if self._identities[i] == identity}
        remainder -= members
        self._rows[identity] = _RowTotals(members)

    def _remove_row(self, identity: Identity) -> None:
        del self._rows[identity], self._emptied_at[identity]
        self._ranking.remove_item(identity)

    @property
    def _row_count(self) -> int:
        return len(self._rows) - (REMAINDER in self._rows)

    def _reclaim_rows(self, count: int) -> bool:
        """Evict rows without a program until `count` new ones fit, and return whether they do."""
        while self._emptied_at and self._row_count + count > self.cap:
            self._remove_row(next(iter(self._emptied_at)))
        return self._row_count + count <= self.cap
