"""CPU time totals of hooks, owners and cgroups, and their rates between two snapshots."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import NamedTuple

from .display_value import ABSENT, DisplayValue

INTERRUPTS, UNKNOWN, OTHER = "(interrupts)", "(unknown)", "(other)"


class Part(StrEnum):
    PROGRAMS = "programs"
    HOOKS = "hooks"
    PROCESS = "process"


class Costs(NamedTuple):
    """All totals are CPU seconds."""

    hooks: Mapping[str, float] = {}
    owners: Mapping[tuple[str, Part], float] = {}
    cgroups: Mapping[tuple[str, str], float] = {}  # by (cgroup, owner)
    unseen: Mapping[str, str] = {}  # for each hook in use, the part that samples miss
    cgroups_absent: str = ""  # the reason and the remedy


class GroupRates(NamedTuple):
    """The CPU usage of an owner or a cgroup, in percent of one CPU."""

    name: str
    cpu_percent: DisplayValue
    parts: Mapping[str, DisplayValue]  # by `Part` for an owner, by owner for a cgroup


class CostRates(NamedTuple):
    hooks: Mapping[str, DisplayValue] = {}
    owners: tuple[GroupRates, ...] = ()
    cgroups: tuple[GroupRates, ...] = ()

    @property
    def cpu_percent(self) -> DisplayValue:
        """The total of all programs and hooks, which the owners and the cgroups add up to."""
        parts = (item for owner in self.owners for item in owner.parts.items())
        return DisplayValue.sum(percent for part, percent in parts if part != Part.PROCESS)

    @classmethod
    def from_totals(
        cls, earlier: Costs, later: Costs, seconds: float, exact_owners: Collection[str] = ()
    ) -> CostRates:
        """A value without samples is absent, because it may still be nonzero.

        The programs of `exact_owners` are not sampled or scaled.
        """
        if seconds <= 0:
            return cls()

        def get_percent(total: float, before: float, exact: bool = False) -> DisplayValue:
            value = (total - before) / seconds * 100
            return DisplayValue.from_value(value, not exact) if value or exact else ABSENT

        owners, cgroups = (defaultdict[str, dict[str, DisplayValue]](dict) for _ in range(2))
        for (owner, part), total in later.owners.items():
            before = earlier.owners.get((owner, part), 0.0)
            is_exact = part is Part.PROGRAMS and owner in exact_owners and total > before
            owners[owner][part] = get_percent(total, before, is_exact or part is Part.PROCESS)
        for (cgroup, owner), total in later.cgroups.items():
            if (rate := get_percent(total, earlier.cgroups.get((cgroup, owner), 0.0))).value:
                cgroups[cgroup][owner] = rate
        hooks = {
            hook: get_percent(total, earlier.hooks.get(hook, 0.0))
            for hook, total in later.hooks.items()
        }
        return cls(hooks, _rank_groups(owners), _rank_groups(cgroups))


def _rank_groups(groups: Mapping[str, Mapping[str, DisplayValue]]) -> tuple[GroupRates, ...]:
    rates = (
        GroupRates(name, DisplayValue.sum(parts.values()), parts) for name, parts in groups.items()
    )
    measured = (group for group in rates if group.cpu_percent.value is not None)
    return tuple(sorted(measured, key=lambda group: (-(group.cpu_percent.value or 0), group.name)))
