"""Filters and sorts the programs that are shown."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...model.display_value import DisplayValue
from ...model.rates import ProgramRates
from ...text import escape_text


def _get_descending_key(display: DisplayValue) -> float | None:
    if display.below_resolution:
        return -5e-324  # Sorts after every positive value, and before 0.
    return None if display.value is None else -display.value


SORT_KEYS: dict[str, Callable[[ProgramRates], float | str | None]] = {
    "id": lambda rates: rates.row.identity.id,
    "name": lambda rates: rates.row.identity.name.casefold() or None,
    "cpu": lambda rates: _get_descending_key(rates.cpu_percent),
    "runs": lambda rates: _get_descending_key(rates.runs_per_second),
    "ns": lambda rates: _get_descending_key(rates.ns_per_run),
    "ipc": lambda rates: _get_descending_key(rates.ipc),
    "owner": lambda rates: rates.row.owner.casefold() or None,
    "attached": lambda rates: rates.row.attached_to.casefold() or None,
}
GROUPINGS = ("program", "owner", "cgroup")


def get_scroll_step(key: str, page: int) -> int:
    """Return the number of lines by which a key scrolls, which is 0 for other keys."""
    steps = {"KEY_UP": -1, "KEY_PPAGE": -page, "KEY_HOME": -sys.maxsize}
    steps |= {"KEY_DOWN": 1, "KEY_NPAGE": page, "KEY_END": sys.maxsize}
    return steps.get(key, 0)


@dataclass
class View:
    sort: str = "cpu"
    reverse: bool = False
    search: str = ""
    by: str = "program"
    maps: bool = False  # show maps instead of programs
    maps_by_fill: bool = False

    def sort_programs(self, programs: Iterable[ProgramRates]) -> list[ProgramRates]:
        """Programs that lack the sort key come last in either direction."""
        get_key = SORT_KEYS[self.sort]
        shown = sorted(filter(self._matches_program, programs), key=_get_tiebreak_key)
        sortable = [rates for rates in shown if get_key(rates) is not None]
        sortable.sort(key=lambda rates: get_key(rates) or 0, reverse=self.reverse)
        return sortable + [rates for rates in shown if get_key(rates) is None]

    def matches(self, *fields: object) -> bool:
        """Return whether each word of the search is in one of a row's fields."""
        text = escape_text(" ".join(str(field or "") for field in fields)) if self.search else ""
        return all(word in text.casefold() for word in self.search.casefold().split())

    def _matches_program(self, rates: ProgramRates) -> bool:
        # The labels of a row of merged programs are only "(several)", so its members are searched.
        labels = [f"{member.owner} {member.attached_to}" for member in rates.row.members]
        return self.matches(*rates.row.identity, *labels)


def _get_tiebreak_key(rates: ProgramRates) -> tuple[float, str, int]:
    return -(rates.runs_per_second.value or 0), rates.row.identity.name, rates.row.identity.id or 0
