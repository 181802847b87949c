"""Keeps one measurement's stacks, and relates them to the runs of their programs."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Set

from ...model.counters import RUN_SECONDS, RUNS, TIME
from ...model.interval import get_increase
from ...model.profile import UNKNOWN_LOCATION, HookCost, Profile, ProgramProfile, Stack, Weight
from ...model.program import Program
from ...model.snapshot import ProgramStatus, Row
from ..attribute import Attribution
from ..select_sources.chains import add_callers
from ..select_sources.selector import IRQS_DISABLED_TYPES
from .symbolizer import ProgramStacks

_OVERFLOW = Stack((UNKNOWN_LOCATION,))
# Samples count as missing once they explain less than this share of the kernel's run time.
_MIN_SAMPLED_SHARE = 0.8
_MAX_PERIOD_NS = 4e6  # assumed if there is no sample


class Recording:
    """Keeps `max_stacks` stacks, and then one more for each of as many programs."""

    def __init__(self, max_stacks: int) -> None:
        self._max_stacks = self._free_count = max_stacks
        self._stacks: dict[Program, dict[Stack, Weight]] = {}
        self._started_at, self._seconds, self._gap = time.time(), 0.0, ""
        self._hook_seconds = defaultdict[str, float](float)
        self._programs_on = defaultdict[str, set[int]](set)
        self._unseen: dict[str, str] = {}
        self._hidden_ids: set[int] = set()
        self._incomplete_ids: set[int] = set()  # Some samples of these programs were withheld.

    def hide_program(self, program_id: int) -> None:
        """Exclude a program for the rest of its life, since its owner can exit while it runs."""
        self._hidden_ids.add(program_id)

    def forget_programs(self, unloaded: Iterable[Program]) -> None:
        self._hidden_ids.difference_update(p.id for p in unloaded if p not in self._stacks)

    def filter_stacks(
        self, stacks: ProgramStacks, may_be_hidden: Callable[[Program], bool]
    ) -> ProgramStacks:
        """Return the stacks that may be recorded."""
        withheld_ids = {program.id for program in stacks if may_be_hidden(program)}
        self._incomplete_ids |= withheld_ids
        return {
            program: weights
            for program, weights in stacks.items()
            if program.id not in self._hidden_ids and program.id not in withheld_ids
        }

    def add(self, stacks: ProgramStacks, seconds: float, gap: str) -> None:
        """Add an interval. `gap` is the reason why it has no samples, if there is one."""
        self._seconds, self._gap = self._seconds + seconds, gap or self._gap
        for program, new in stacks.items():
            if program in self._stacks or len(self._stacks) < self._max_stacks:
                kept = self._stacks.setdefault(program, {})
                for stack, weight in new.items():
                    self._free_count -= stack not in kept
                    weight.add_to(
                        kept, stack if stack in kept or self._free_count >= 0 else _OVERFLOW
                    )

    def add_hooks(self, attribution: Attribution) -> None:
        """Add an interval. A program that has left a hook still shares the time up to then."""
        for record in attribution.hook_records:
            self._hook_seconds[str(record.source)] += record.seconds
        for hook, program_ids in attribution.shares.programs_on.items():
            if len(self._programs_on[hook]) < self._max_stacks:
                self._programs_on[hook].update(program_ids)
        self._unseen.update(attribution.shares.unseen)

    def build_profile(
        self, rows: Iterable[Row], has_selection: bool, is_excluded: Callable[[Program], bool]
    ) -> Profile:
        """A selection includes the programs that the selected ones call."""
        rows_by_id = {row.identity.id: row for row in rows if row.identity.id and row.members}
        statuses = {i: row.members[0] for i, row in rows_by_id.items()}
        totals = {i: get_increase(None, row, self._seconds, 0) for i, row in rows_by_id.items()}
        runs = {i: counters[RUNS] for i, counters in totals.items() if counters.get(RUNS)}
        programs = {program.id: program for program in self._stacks}
        programs |= {i: status.program for i, status in statuses.items()}

        def get_callers(program_id: int) -> frozenset[int]:
            return statuses[program_id].callers if program_id in statuses else frozenset()

        reached_from = {i: add_callers([i], get_callers) for i in programs}
        # A program that several entries reach counts for each, which can only hide a gap.
        weights = defaultdict[int, list[Weight]](list)
        for program, stacks in self._stacks.items():
            for entry in reached_from[program.id]:
                weights[entry] += stacks.values()
        unsampled = {
            i: _get_unsampled_share(statuses[i], totals[i].get(RUN_SECONDS, 0), count, weights[i])
            for i, count in runs.items()
            if not self._gap and i not in self._incomplete_ids
        }
        selected_ids = {i for i, status in statuses.items() if status.selected}
        profiles = []
        for program_id, program in programs.items():
            entries = sorted(reached_from[program_id] & runs.keys())
            entry_names = ", ".join(sorted({programs[i].name for i in entries}))
            is_complete = not self._gap and program_id not in self._incomplete_ids
            profile = ProgramProfile(
                program_id,
                program.name,
                program.type,
                tuple(self._stacks.get(program, {}).items()),
                runs=(sum(runs[i] for i in entries) or None) if is_complete else None,
                runs_of="" if entries == [program_id] else entry_names,
                unsampled=max((unsampled.get(i, 0.0) for i in entries), default=0.0),
                hooks=self._get_hook_costs(reached_from[program_id]),
            )
            is_requested = not has_selection or reached_from[program_id] & selected_ids
            is_notable = profile.stacks or unsampled.get(program_id) or program_id in selected_ids
            is_hidden = program_id in self._hidden_ids or is_excluded(program)
            if is_requested and is_notable and not is_hidden:
                profiles.append(profile)
        profiles.sort(key=lambda profile: (-profile.nanoseconds, -profile.unsampled))
        return Profile(self._started_at, self._seconds, tuple(profiles), self._gap)

    def _get_hook_costs(self, chain: Set[int]) -> tuple[HookCost, ...]:
        return tuple(
            HookCost(
                hook,
                None if self._gap else self._hook_seconds.get(hook, 0.0) * 1e9 or None,
                len(program_ids),
                self._unseen.get(hook, ""),
            )
            for hook, program_ids in sorted(self._programs_on.items())
            if not program_ids.isdisjoint(chain)
        )


def _get_unsampled_share(
    status: ProgramStatus, seconds: float, runs: float, weights: list[Weight]
) -> float:
    """Return the share of a chain's run time that has no samples, if that is significant."""
    if status.program.type not in IRQS_DISABLED_TYPES or status.program.sleepable or not seconds:
        return 0.0
    count, sampled_ns = sum(w.samples for w in weights), sum(w.nanoseconds for w in weights)
    period_ns, total_ns = sampled_ns / count if count else _MAX_PERIOD_NS, seconds * 1e9
    # The kernel's own timing was subtracted from the run time, and may have left as much again.
    timing_ns = runs * status.subtracted[TIME].value if TIME in status.subtracted else 0.0
    upper_bound_ns = sampled_ns + 3 * math.sqrt(total_ns * period_ns) + timing_ns
    return 1 - sampled_ns / total_ns if upper_bound_ns < total_ns * _MIN_SAMPLED_SHARE else 0.0
