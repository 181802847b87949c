"""Finds the innermost BPF program in each kernel stack of a ring buffer's records."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfskel import perf

from ...discover.catalog import Code
from ...discover.listing import Listing
from . import side_band
from .side_band import SideBand

Words = NDArray[np.uint64]
Indexes = NDArray[np.intp]

SAMPLE_TYPE = perf.SAMPLE_TID | perf.SAMPLE_TIME | perf.SAMPLE_CPU | perf.SAMPLE_CALLCHAIN
LINK_REGISTER = 1 << 30  # in arm64's `sample_regs_intr`
# The word indexes of a sample after its header. The call chain begins with a context marker.
_TASK, _TIME, _CPU, _DEPTH, _MARKER, _IP, _CALLER = range(1, 8)
_MAX_TIME_NS = 2**63
_MAX_CALL_SITES = 1 << 16


class Stacks(NamedTuple):
    """The other arrays have an index into `words` for each sample. A stack is innermost first.

    On arm64 the second address is the link register.
    """

    words: Words
    leaves: Indexes
    ends: Indexes  # A stack in user space ends at or before its leaf.
    program_frames: Indexes  # equal to `ends` if no frame is in a program

    def select(self, mask: NDArray[np.bool_]) -> Stacks:
        return Stacks(self.words, self.leaves[mask], self.ends[mask], self.program_frames[mask])

    def as_bytes(self) -> list[bytes]:
        data = self.words.tobytes()
        spans = zip(self.leaves.tolist(), self.ends.tolist(), strict=True)
        return [data[8 * start : 8 * end] for start, end in spans]


class Samples(NamedTuple):
    """The arrays have an element for each sample."""

    cpus: Indexes
    programs: Indexes  # the innermost one's id, or 0
    idle: NDArray[np.bool_]  # the idle task was running, perhaps with an interrupt on top
    cgroups: Words  # the id of the task's cgroup, or 0
    stacks: Stacks
    side_band: SideBand  # the other records in the same rings


class Throttling(NamedTuple):
    cpu: int
    time_ns: int
    is_start: bool


class AddressTable:
    """Maps addresses to programs, within the period in which each was certainly loaded."""

    def __init__(self, code: Mapping[int, Code], lifetimes: Mapping[int, tuple[int, int]]) -> None:
        rows = sorted((*span, i, *lifetimes[i]) for i in code for span in code[i])
        table = np.array([(0, 0, 0, 0, 0), *rows], np.uint64).T.copy()
        self._starts, self._ends, self._ids, self._since, self._until = table
        self._low, self._high = (rows[0][0], rows[-1][1]) if rows else (0, 0)

    def find_rows(self, words: Words) -> tuple[Indexes, Indexes]:
        """Return the indexes of the words that point into a program, and their rows."""
        candidates = np.flatnonzero((words >= self._low) & (words < self._high))
        rows = np.searchsorted(self._starts, words[candidates], side="right") - 1
        inside = words[candidates] < self._ends[rows]
        return candidates[inside], rows[inside]

    def find_programs(self, rows: Indexes, times: Words | None = None) -> Indexes:
        """Return each row's program, or 0 if it did not have the address at that time."""
        ids: Indexes = self._ids[rows].astype(np.intp)
        if times is not None:
            ids *= (self._since[rows] <= times) & (times <= self._until[rows])
        return ids


class ProgramAddresses:
    """The addresses of the loaded programs, and of those that the last listing found gone."""

    def __init__(self, listing: Listing) -> None:
        self._code = dict(listing.code)
        self._lifetimes = dict.fromkeys(self._code, (0, _MAX_TIME_NS))
        self.tables = [AddressTable(self._code, self._lifetimes)]

    def update_programs(self, listing: Listing) -> None:
        gone = {i.id: self._code.pop(i.id) for i in listing.removed if i.id in self._code}
        ended = {i: (self._lifetimes.pop(i)[0], listing.changed_at[i]) for i in gone}
        for program in listing.added:
            self._code[program.id] = listing.code[program.id]
            self._lifetimes.setdefault(program.id, (listing.changed_at[program.id], _MAX_TIME_NS))
        has_changed = gone or listing.added
        loaded = AddressTable(self._code, self._lifetimes) if has_changed else self.tables[0]
        # A new program can have the addresses of one that has gone, so they need two tables.
        self.tables = [loaded, AddressTable(gone, ended)] if gone else [loaded]

    def get_most_sampled(self, data: bytes, count: int) -> list[int]:
        """Estimate the `count` busiest programs, without the cost of parsing `data`."""
        table = self.tables[0]
        _, rows = table.find_rows(np.frombuffer(data, np.uint64))
        ids, hits = np.unique(table.find_programs(rows), return_counts=True)
        return list(ids[np.argsort(-hits)[:count]].tolist())


class StackParser:
    """An unwinder that follows frame pointers skips the caller of a function without a frame.

    On arm64 the link register names that caller. On x86-64 it is inferred from the call site.
    """

    def __init__(self, link_register: bool, frame_pointers: bool, cgroups: bool = False) -> None:
        self._has_cgroups = cgroups
        self._link_register, self._frame_pointers = link_register, frame_pointers
        self._call_sites: dict[tuple[int, int], int] = {}  # the last program, by CPU and address
        self._deferred = b""

    def parse(
        self, new_data: bytes, addresses: ProgramAddresses, until: int
    ) -> tuple[Samples, list[Throttling]]:
        """Samples after `until` wait for the next call, since their programs may be unknown yet."""
        data = self._deferred + new_data
        words = np.frombuffer(data, np.uint64).copy()
        starts = np.array(perf.find_record_offsets(data), np.intp)
        kinds, ends = words[starts] & 0xFFFFFFFF, starts + (words[starts] >> 51).astype(np.intp)
        is_start = kinds == perf.RECORD_THROTTLE
        throttling = [
            Throttling(int(words[ends[i] - 1]), int(words[starts[i] + 1]), bool(is_start[i]))
            for i in np.flatnonzero(is_start | (kinds == perf.RECORD_UNTHROTTLE))
        ]

        is_sample = kinds == perf.RECORD_SAMPLE
        others = np.flatnonzero(np.isin(kinds, side_band.KINDS))
        other_records = side_band.parse_records(data[8 * starts[i] : 8 * ends[i]] for i in others)
        starts, ends = starts[is_sample], ends[is_sample]
        late = words[starts + _TIME] > until
        self._deferred = b"".join(
            data[8 * start : 8 * end] for start, end in zip(starts[late], ends[late], strict=True)
        )
        starts, ends = starts[~late], ends[~late]
        cgroups = np.zeros(len(starts), np.uint64)
        if self._has_cgroups:
            ends = ends - 1
            cgroups = words[ends]
        if self._link_register:
            # The register comes last. Insert it into the chain after the first frame.
            in_kernel = words[starts + _DEPTH] >= 2
            bases, last = starts[in_kernel], ends[in_kernel] - 1
            words[bases + _MARKER], words[bases + _IP] = words[bases + _IP], words[last]

        cpus = words[starts + _CPU].astype(np.intp)
        frames, programs = _find_innermost_frames(words, starts, ends, addresses)
        if self._frame_pointers:
            self._guess_skipped_programs(words, starts, ends, frames, programs)
        chain_ends = starts + _MARKER + words[starts + _DEPTH].astype(np.intp)
        leaves = starts + (_MARKER if self._link_register else _IP)
        stacks = Stacks(words, leaves, chain_ends, np.minimum(frames, chain_ends))
        idle = words[starts + _TASK] == 0
        return Samples(cpus, programs, idle, cgroups, stacks, other_records), throttling

    def _guess_skipped_programs(
        self, words: Words, starts: Indexes, ends: Indexes, frames: Indexes, programs: Indexes
    ) -> None:
        """A function whose caller seems to be the code that runs programs was called by one.

        Assume the program that was last seen calling a helper from that call site on that CPU.
        """
        if len(self._call_sites) > _MAX_CALL_SITES:
            self._call_sites.clear()
        deep = np.flatnonzero(ends > starts + _CALLER)
        callers = np.where(programs > 0, np.minimum(frames + 1, ends - 1), starts + _CALLER)[deep]
        call_sites = zip(words[starts[deep] + _CPU].tolist(), words[callers].tolist(), strict=True)
        in_helper = (frames > starts + _IP)[deep].tolist()
        for index, call_site, is_call in zip(deep.tolist(), call_sites, in_helper, strict=True):
            if not programs[index]:
                programs[index] = self._call_sites.get(call_site, 0)
            elif is_call:
                self._call_sites[call_site] = programs[index]


def _find_innermost_frames(
    words: Words, starts: Indexes, ends: Indexes, addresses: ProgramAddresses
) -> tuple[Indexes, Indexes]:
    """Return the index of each sample's innermost frame of a program, and that program's id."""
    frames, programs = ends.copy(), np.zeros(len(starts), np.intp)
    for table in addresses.tables if len(starts) else ():
        indexes, rows = table.find_rows(words)
        samples = np.searchsorted(starts, indexes, side="right") - 1
        ids = table.find_programs(rows, words[starts[samples] + _TIME])
        valid = np.flatnonzero((samples >= 0) & (indexes < frames[samples]) & (ids > 0))
        hit, first = np.unique(samples[valid], return_index=True)
        frames[hit], programs[hit] = indexes[valid[first]], ids[valid[first]]
    return frames, programs
