"""Gives each stack sample its program or hook, its cgroup, and whether it was in an interrupt."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..collectors.arithmetic import Floats
from ..collectors.samples.collector import SampleReading
from ..collectors.samples.hook_symbols import HookTable
from ..collectors.samples.stacks import Indexes, Samples, Stacks, Words
from ..discover.hooks import Extent, HookSite
from ..model.counters import TIME

INTERRUPT_CGROUP_ID = 0  # No cgroup has this id.


class Hits(NamedTuple):
    """The samples that hit a program. The arrays have an element for each."""

    programs: Indexes
    cpus: Indexes
    amounts: Floats  # of the event; time is in nanoseconds
    stacks: Stacks = Stacks(np.zeros(0, np.uint64), *np.zeros((3, 0), np.intp))


class ClassifiedSamples(NamedTuple):
    hits: Mapping[str, Hits]  # by event
    program_seconds: Sequence[tuple[int, int, float]] = ()  # after a program id and a cgroup id
    hook_seconds: Sequence[tuple[HookSite, int, float]] = ()  # after a site and a cgroup id
    known_sites: tuple[HookSite, ...] = ()  # empty until the kernel's symbols have been read
    new_cgroups: Mapping[int, str] = {}  # paths by id


class SampleClassifier:
    def __init__(self) -> None:
        # The addresses of the SHARED_LEAF functions that have been seen to call their hook.
        self._confirmed_starts: Words = np.zeros(0, np.uint64)

    def classify_samples(self, reading: SampleReading) -> ClassifiedSamples:
        (samples, nanoseconds), table = reading.streams[TIME], reading.hook_table
        words, leaves, ends, program_frames = samples.stacks
        site_indexes, interrupt_frames = self.classify_stacks(table, words, leaves, ends)
        # An interrupt's time does not belong to the program that it interrupted.
        is_interrupted = (interrupt_frames < program_frames) & (program_frames < ends)
        programs = samples.programs * ~is_interrupted
        cgroups = np.where(interrupt_frames < ends, np.uint64(INTERRUPT_CGROUP_ID), samples.cgroups)
        streams = {**reading.streams, TIME: (samples._replace(programs=programs), nanoseconds)}
        by_site = _sum_seconds(site_indexes * (programs == 0), cgroups, nanoseconds)
        return ClassifiedSamples(
            {event: _select_hits(*stream) for event, stream in streams.items()},
            list(_sum_seconds(programs, cgroups, nanoseconds)),
            [(table.sites[index], cgroup_id, seconds) for index, cgroup_id, seconds in by_site],
            table.sites if table.has_kernel_symbols else (),
            samples.side_band.cgroups,
        )

    def classify_stacks(
        self, table: HookTable, words: Words, leaves: Indexes, ends: Indexes
    ) -> tuple[Indexes, Indexes]:
        """Return each stack's index into `table.sites`, and its innermost interrupt entry.

        A stack is `words[leaf:end]`. One without an interrupt entry gets its `end` instead.
        """
        site_indexes, interrupt_frames = np.zeros(len(leaves), np.intp), ends.copy()
        if not len(leaves):
            return site_indexes, interrupt_frames
        frames = np.flatnonzero(words >= table.starts[min(1, len(table.starts) - 1)])
        rows = np.searchsorted(table.starts, words[frames], side="right") - 1
        stacks = np.searchsorted(leaves, frames, side="right") - 1
        is_listed = (words[frames] < table.ends[rows]) & (stacks >= 0) & (frames < ends[stacks])
        frames, rows, stacks = frames[is_listed], rows[is_listed], stacks[is_listed]
        extents, frame_sites = table.extents[rows], table.site_indexes[rows]

        # These frames were called by the next frame, which is part of the same hook.
        callees = np.flatnonzero((np.diff(frames) == 1) & (np.diff(table.hook_indexes[rows]) == 0))
        helpers = callees[extents[callees] == Extent.HELPER]
        frame_sites[helpers] = frame_sites[helpers + 1]
        if len(shared := np.flatnonzero(extents == Extent.SHARED_LEAF)):
            callers = table.starts[rows[np.intersect1d(callees + 1, shared)]]
            confirmed = np.concatenate([self._confirmed_starts, callers])
            self._confirmed_starts = np.intersect1d(confirmed, table.starts)
            frame_sites[shared[~np.isin(table.starts[rows[shared]], self._confirmed_starts)]] = 0

        is_leaf = frames == leaves[stacks]
        decides = is_leaf | ((extents != Extent.LEAF) & (extents != Extent.SHARED_LEAF))
        # Of several values for one index NumPy assigns the last, so the order is reversed.
        site_indexes[stacks[decides][::-1]] = frame_sites[decides][::-1]
        is_entry = extents == Extent.INTERRUPT
        interrupt_frames[stacks[is_entry][::-1]] = frames[is_entry][::-1]
        return site_indexes, interrupt_frames


def _select_hits(samples: Samples, amounts: Floats) -> Hits:
    is_hit = samples.programs > 0
    return Hits(
        samples.programs[is_hit],
        samples.cpus[is_hit],
        amounts[is_hit],
        samples.stacks.select(is_hit),
    )


def _sum_seconds(
    keys: Indexes, cgroups: Words, nanoseconds: Floats
) -> Iterator[tuple[int, int, float]]:
    """Return the seconds of each pair of a nonzero key and a cgroup id."""
    indexes = np.flatnonzero(keys)
    cgroup_ids, cgroup_indexes = np.unique(cgroups[indexes], return_inverse=True)
    pairs, inverse = np.unique(keys[indexes] << 32 | cgroup_indexes, return_inverse=True)
    seconds = np.bincount(inverse, nanoseconds[indexes], len(pairs)) / 1e9
    columns = (pairs >> 32).tolist(), cgroup_ids[pairs & 0xFFFFFFFF].tolist(), seconds.tolist()
    return zip(*columns, strict=True)
