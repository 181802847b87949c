"""Relates samples, which hit single programs, to run time, which belongs to whole chains.

A chain is an entry program with all that it can reach by tail calls, and their extensions.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache

Callers = Callable[[int], frozenset[int]]
SampledSeconds = dict[int, float]  # seconds by program id


def add_callers(program_ids: Iterable[int], get_callers: Callers) -> set[int]:
    reached = frontier = set(program_ids)
    while frontier := set[int]().union(*map(get_callers, frontier)) - reached:
        reached |= frontier
    return reached


def group_by_entry(
    samples: SampledSeconds, get_callers: Callers, time_rates: Mapping[int, float]
) -> dict[int, SampledSeconds]:
    """Divide each program's samples among the entries that reach it, by their run time."""

    # Hundreds of programs can be in one array, and so have the same callers.
    @cache
    def get_running_callers(direct: frozenset[int]) -> dict[int, float]:
        return {e: time_rates[e] for e in add_callers(direct, get_callers) if e in time_rates}

    chains = defaultdict[int, SampledSeconds](dict)
    for program_id, seconds in samples.items():
        weights = get_running_callers(get_callers(program_id))
        if program_id in time_rates or not weights:
            weights = weights | {program_id: time_rates.get(program_id, 0.0)}
        total = sum(weights.values())
        for entry, weight in weights.items():
            chains[entry][program_id] = seconds * (weight / total if total else 1 / len(weights))
    return chains


class ChainShares:
    """Each member's share of its entry's run time, where samples may see only a part of that."""

    def __init__(self) -> None:
        self._pending = defaultdict[int, SampledSeconds](dict)
        self._shares: dict[int, dict[int, float]] = {}
        self.members: set[int] = set()  # of the chains in which samples have hit a callee

    def add_samples(self, entry: int, samples: SampledSeconds) -> None:
        pending = self._pending[entry]
        for program_id, seconds in samples.items():
            pending[program_id] = pending.get(program_id, 0.0) + seconds
        if samples.keys() - {entry}:
            self.members |= {entry, *samples}

    def update_shares(self, entry: int) -> None:
        """Recompute the shares of `entry`'s chain from the samples since the last call, if any."""
        pending = self._pending.pop(entry, {})
        if total := sum(pending.values()):
            self._shares[entry] = {member: seconds / total for member, seconds in pending.items()}

    def get_shares(self, entry: int) -> Mapping[int, float]:
        """An entry whose chain no sample has hit, as with interrupts off, keeps all its time."""
        return self._shares.get(entry) or {entry: 1.0}

    def forget_programs(self, program_ids: set[int]) -> None:
        self.members -= program_ids
        for table in (self._pending, self._shares):
            for entry in [e for e, members in table.items() if program_ids & {e, *members}]:
                del table[entry]
