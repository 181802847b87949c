"""Memory and fill ratio of maps, merged and capped for output."""

import heapq
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from .labels import get_common_label

OTHER, OWN = "(other)", "(bpfstat)"

_MAX_OWNERS = 25


class UncountedReason(StrEnum):
    """Why a map of a type that can fill up has no entry count."""

    NO_COUNTER = auto()
    TOO_LARGE = auto()
    KERNEL_REFUSES = auto()

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    UncountedReason.NO_COUNTER: "the kernel has no entry count that bpfstat can read",
    UncountedReason.TOO_LARGE: "counting it would exceed the budget; the kernel's own count needs "
    "Linux 6.6 and BPF iterators",
    UncountedReason.KERNEL_REFUSES: "this kernel has no BTF, or denies BPF reads of kernel memory",
}


class MapRow(NamedTuple):
    """One map, or several merged maps with their total memory and their highest fill ratio."""

    id: int | None  # None for merged maps
    name: str
    type: str
    owner: str = ""
    programs: tuple[str, ...] = ()  # names
    memory: int | None = None  # None for map types whose memory the kernel does not report
    max_entries: int | None = None  # bytes, for a ring buffer
    entries: int | None = None
    uncounted: UncountedReason | None = None
    instances: int = 1
    sized_to_content: bool = False  # Such a map is full by design, so it has no fill ratio.

    @property
    def fill(self) -> float | None:
        is_known = self.entries is not None and self.max_entries and not self.sized_to_content
        return (self.entries or 0) / (self.max_entries or 1) if is_known else None

    @property
    def pressure(self) -> float:
        """The fill ratio, or 0 for an LRU map, which evicts entries when it is full."""
        return 0.0 if self.type.startswith("lru_") else self.fill or 0.0


class OwnerMemory(NamedTuple):
    maps: int = 0
    programs: int = 0


class MapReport(NamedTuple):
    rows: tuple[MapRow, ...] = ()  # largest first
    owners: Mapping[str, OwnerMemory] = {}
    loaded: int = 0
    over_cap: int = 0  # maps that are summed in the row OTHER
    unread: int = 0  # maps that are skipped because they might be program arrays
    uncounted: Mapping[UncountedReason, int] = {}
    nominal: bool = False  # The kernel computes memory from capacity, not from allocations.
    read_at: float = 0.0  # by the daemon's monotonic clock, which a client cannot compare with
    age_seconds: float = 0.0  # at the time of the snapshot; 0 unless a reading is repeated

    @property
    def memory(self) -> int:
        return sum(row.memory or 0 for row in self.rows)

    def sort_and_cap(self, by_name: bool = False, cap: int = sys.maxsize) -> MapReport:
        """Merge maps of equal name and type if `by_name`, and cap the rows and the owners."""
        rows = _merge_clones(self.rows) if by_name else list(self.rows)
        if cap == sys.maxsize:
            return self._replace(rows=_sort_by_memory(rows))
        kept, rest = _select_top_rows([row for row in rows if row.name != OTHER], cap)
        rest += [row for row in rows if row.name == OTHER]  # The report was capped before.
        if rest:
            kept.append(_sum_rows(rest, OTHER))
        over_cap = sum(row.instances for row in rest)
        owners = _cap_owners(self.owners)
        return self._replace(rows=_sort_by_memory(kept), owners=owners, over_cap=over_cap)


def summarize_maps(maps: Collection[MapRow], code: Mapping[str, int]) -> MapReport:
    """Total the maps by owner. `code` is the memory of each owner's programs."""
    map_bytes: dict[str, int] = defaultdict(int)
    for row in maps:
        map_bytes[row.owner] += row.memory or 0
    rows = [row for row in maps if row.name != OWN]
    if own := [row for row in maps if row.name == OWN]:
        rows.append(_sum_rows(own, OWN)._replace(owner=OWN))
    return MapReport(
        tuple(rows),
        {owner: OwnerMemory(map_bytes[owner], code.get(owner, 0)) for owner in {*map_bytes, *code}},
        loaded=len(maps),
        uncounted=dict(Counter(row.uncounted for row in rows if row.uncounted)),
    )


def _select_top_rows(rows: list[MapRow], count: int) -> tuple[list[MapRow], list[MapRow]]:
    """Select `count` rows, up to half by fill ratio and others by size. Return (kept, rest)."""
    nonempty = (row for row in rows if row.entries and row.pressure)
    fullest = heapq.nlargest(count - count // 2, nonempty, key=lambda row: row.pressure)
    selected_ids = set(map(id, fullest))
    by_size = _sort_by_memory(row for row in rows if id(row) not in selected_ids)
    remaining = count - len(fullest)
    return [*fullest, *by_size[:remaining]], list(by_size[remaining:])


def _sum_rows(rows: Collection[MapRow], name: str) -> MapRow:
    sizes = [row.memory for row in rows if row.memory is not None]
    instances = sum(row.instances for row in rows)
    return MapRow(None, name, "", memory=sum(sizes) if sizes else None, instances=instances)


def _merge_clones(rows: Iterable[MapRow]) -> list[MapRow]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.name, row.type].append(row)
    return [_merge_rows(clones) for clones in groups.values()]


def _merge_rows(clones: list[MapRow]) -> MapRow:
    if len(clones) == 1:
        return MapRow(None, *clones[0][1:])
    fullest = max(
        clones, key=lambda row: (row.entries is not None, row.fill is not None, row.fill or 0)
    )
    total = _sum_rows(clones, "")
    return fullest._replace(
        id=None,
        owner=get_common_label(row.owner for row in clones),
        programs=tuple(sorted({name for row in clones for name in row.programs})),
        memory=total.memory,
        instances=total.instances,
    )


def _sort_by_memory(rows: Iterable[MapRow]) -> tuple[MapRow, ...]:
    return tuple(sorted(rows, key=lambda row: -(row.memory or 0)))


def _cap_owners(owners: Mapping[str, OwnerMemory]) -> dict[str, OwnerMemory]:
    ranked = sorted(owners.items(), key=lambda item: (-sum(item[1]), item[0]))
    kept = dict(ranked[:_MAX_OWNERS])
    if rest := [memory for _, memory in ranked[_MAX_OWNERS:]]:
        columns = zip(kept.get(OTHER, OwnerMemory()), *rest, strict=True)
        kept[OTHER] = OwnerMemory(*map(sum, columns))
    return kept
