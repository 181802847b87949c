"""Compares two JSON profiles: which lines, helpers and maps changed in time per run."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ...errors import UserError
from ...render.tables import format_table
from ...text import escape_text
from ..profile.document import VERSION, VERSION_KEY, SavedProfile, SavedProgram, SavedShare
from .changes import STANDARD_ERRORS
from .saved import EXIT_UNUSABLE

_PROFILE_KEY = re.compile(rf'"{VERSION_KEY}"\s*:')
_SECTIONS: dict[str, Callable[[SavedProgram], list[SavedShare]]] = {
    "LINE": lambda program: program.lines,
    "HELPER": lambda program: program.helpers,
    "MAP": lambda program: program.maps,
}


class _Cost(NamedTuple):
    per_run: float = 0.0
    samples: int = 0
    label: str = ""


class _ProgramGroup(NamedTuple):
    """All programs of one name and type in one file."""

    programs: Sequence[SavedProgram]

    @property
    def runs(self) -> float:
        return sum(p.runs or 0 for p in self.programs)

    @property
    def total(self) -> _Cost:
        total_ns = sum((p.ns_per_run or 0) * (p.runs or 0) for p in self.programs)
        return _Cost(total_ns / self.runs, sum(p.samples for p in self.programs))

    def describe_gap(self, file: str) -> str:
        if not self.programs:
            return f"no samples in {file}"
        is_complete = all(p.ns_per_run and p.runs and p.samples for p in self.programs)
        return "" if is_complete else f"no time per run in {file}"

    def sum_costs(self, section: str) -> dict[object, _Cost]:
        """Sum a section's rows. An edit renumbers lines, so their file and text identify them."""
        costs, runs = defaultdict[object, _Cost](_Cost), self.runs
        for program in self.programs:
            for share in _SECTIONS[section](program):
                key = (share.name.rpartition(":")[0], share.text) if share.text else share.name
                per_run, samples, label = costs[key]
                costs[key] = _Cost(
                    per_run + (share.ns_per_run or 0) * (program.runs or 0) / runs,
                    samples + share.samples,
                    label or f"{share.name}  {share.text or ''}",
                )
        return costs


def is_profile(text: str) -> bool:
    return bool(_PROFILE_KEY.search(text))


def parse_profile(path: str, text: str) -> SavedProfile:
    try:
        profile = msgspec.json.decode(text, type=SavedProfile)
        if profile.bpfstat_profile == VERSION:
            return profile
        cause = "another version of bpfstat wrote it"
    except (msgspec.DecodeError, RecursionError) as error:
        cause = escape_text(str(error)[:100]) if is_profile(text) else "only the other is a profile"
    remedy = "save both with `bpfstat profile --format json -o FILE`"
    raise UserError(f"cannot use {path!r}: {cause}; {remedy}", EXIT_UNUSABLE)


def compare_profiles(old: SavedProfile, new: SavedProfile) -> str:
    groups = defaultdict[str, tuple[list[SavedProgram], list[SavedProgram]]](lambda: ([], []))
    for index, profile in ((1, new), (0, old)):
        for program in profile.programs:
            groups[escape_text(f"{program.name} ({program.type})")][index].append(program)
    parts, gaps = [], []
    for title, sides in groups.items():
        before, after = map(_ProgramGroup, sides)
        if gap := ", ".join(filter(None, (before.describe_gap("OLD"), after.describe_gap("NEW")))):
            gaps.append(f"{title}: {gap}")
        else:
            parts.append("\n".join(_format_changes(title, before, after)))
    if not parts:
        raise UserError(
            f"no program has a time per run in both profiles ({'; '.join(gaps[:3]) or 'no samples'}"
            "); save both with the programs under load",
            EXIT_UNUSABLE,
        )
    return "\n\n".join([*parts, *(["\n".join(gaps)] if gaps else [])])


def _format_changes(title: str, before: _ProgramGroup, after: _ProgramGroup) -> Iterator[str]:
    totals = old_total, new_total = before.total, after.total

    def compute_noise(old: _Cost, new: _Cost) -> float:
        # A count of n samples has a standard error of sqrt(n), and 0 counts as 1.
        errors = (
            total.per_run / total.samples * math.sqrt(max(cost.samples, 1))
            for cost, total in zip((old, new), totals, strict=True)
        )
        return STANDARD_ERRORS * math.hypot(*errors)

    percent = 100 / (old_total.per_run or math.inf)
    yield (
        f"{title}: ~{old_total.per_run:.1f} to ~{new_total.per_run:.1f} ns per run, "
        f"{(new_total.per_run - old_total.per_run) * percent:+.1f}% "
        f"+-{compute_noise(*totals) * percent:.1f}%"
    )
    rows: list[list[str]] = []
    for section in _SECTIONS:
        old, new = before.sum_costs(section), after.sum_costs(section)
        pairs = [(old[key], new[key]) for key in [*{**new, **old}]]
        changed = [(a, b) for a, b in pairs if abs(b.per_run - a.per_run) > compute_noise(a, b)]
        if changed:
            rows += [""] * 5, ["OLD", "NEW", "CHANGE", "NOISE", section]
        for a, b in sorted(changed, key=lambda pair: -abs(pair[1].per_run - pair[0].per_run)):
            costs = (f"{cost.per_run:.1f}" if cost.samples else "-" for cost in (a, b))
            change = f"{b.per_run - a.per_run:+.1f}", f"{compute_noise(a, b):.1f}"
            rows.append([*costs, *change, escape_text(b.label or a.label)])
    if rows:
        table = format_table(rows[1], rows[2:], numeric=range(4))
        yield from (f"  {row}".rstrip() for row in ["", *table.split("\n")])
    else:
        yield "  No line, helper or map changed by more than the sampling noise."
