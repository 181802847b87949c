"""Formats the totals of owners or of cgroups, and the line on hooks."""

from collections.abc import Mapping, Sequence

from ...model.costs import CostRates, GroupRates, Part
from ...model.display_value import ABSENT, DisplayValue
from ...text import escape_text, truncate_list
from .columns import Glyphs, fit_table
from .view import View


def sort_groups(rates: CostRates, view: View) -> list[GroupRates]:
    """Sort by name if the view asks for that, and otherwise by CPU time."""
    groups = rates.owners if view.by == "owner" else rates.cgroups
    shown = [group for group in groups if view.matches(group.name)]
    if view.sort in ("name", "owner"):
        shown.sort(key=lambda group: group.name.casefold())
    return shown[::-1] if view.reverse else shown


def fit_groups(groups: Sequence[GroupRates], by: str, width: int, glyphs: Glyphs) -> list[str]:
    """Format the table within `width` cells. The total and the name are the last to be dropped."""
    drop_order = (3, 2, 1, 4, 0) if by == "owner" else (2, 1, 0)
    return fit_table(*build_cells(groups, by), width, glyphs, drop_order)


def build_cells(groups: Sequence[GroupRates], by: str) -> tuple[list[str], list[list[str]], range]:
    """Return the header, the rows and the indexes of the numeric columns."""
    if by == "owner":
        header, numeric = ["CPU%", *(part.upper() for part in Part), "OWNER"], range(4)
        rows = [[g.cpu_percent, *(g.parts.get(p, ABSENT) for p in Part), g.name] for g in groups]
    else:
        header, numeric = ["CPU%", "CGROUP", "PAID FOR"], range(1)
        rows = [
            [g.cpu_percent, g.name, ", ".join(truncate_list(format_shares(g.parts)))]
            for g in groups
        ]
    header = [title.rjust(6) if title == "CPU%" else title for title in header]
    return header, [[escape_text(str(cell)) for cell in row] for row in rows], numeric


def format_shares(parts: Mapping[str, DisplayValue]) -> list[str]:
    """List the parts with their percentages of one CPU, the largest first."""
    ranked = sorted(parts.items(), key=lambda item: (-(item[1].value or 0), item[0]))
    return [f"{name} {percent}%" for name, percent in ranked if percent.value]


def describe_group(group: GroupRates, by: str) -> dict[str, object]:
    return {
        by: group.name,
        "cpu_percent": group.cpu_percent.value,
        "parts" if by == "owner" else "owners": {
            name: percent.value for name, percent in group.parts.items()
        },
        "estimated": [name for name, percent in group.parts.items() if percent.estimated],
    }
