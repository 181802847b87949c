"""Matches the programs of two results, and evaluates the change in each cost per run."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...model.counters import TIME
from ...model.counts import sum_counts
from .saved import SavedLine

MIN_RUNS = 100
# The noise is this many standard errors, which is above Student's t at 95% from -r 5 on.
STANDARD_ERRORS = 3
# Noise and calibration error can explain an increase of at most this multiple of the limit.
_MAX_NOISE_FACTOR = 2
# These are positive for every run, so an exact 0 means a broken clock or counter.
_NEVER_ZERO = (TIME, "cycles", "cpu-cycles", "instructions")


class SavedCost(NamedTuple):
    """The cost of one run, in one file."""

    per_run: float
    error: float  # the error of the overhead that was subtracted
    standard_error: float  # between repetitions
    measured: float  # the runs that it was read on
    programs: int  # how many were merged


class Change(NamedTuple):
    program: str
    detail: str  # the type or the owner, if it distinguishes programs of one name
    owners: tuple[str, ...]
    event: str
    old: SavedCost | str  # a cost, or the reason why there is none
    new: SavedCost | str
    is_required: bool  # whether --fail-above needs both costs
    is_callee: bool = False  # whether both files have its cost only in a caller's row

    @property
    def costs(self) -> list[SavedCost]:
        return [side for side in (self.old, self.new) if isinstance(side, SavedCost)]

    @property
    def percent(self) -> float | None:
        """Return the increase, which is infinite from 0, or None if a cost is missing."""
        if len(self.costs) < 2:
            return None
        return self._to_percent(self.costs[1].per_run - self.costs[0].per_run)

    @property
    def noise(self) -> float:
        """Return the change, in percent, that the variance between repetitions could explain."""
        error = math.hypot(*(cost.standard_error for cost in self.costs))
        return self._to_percent(STANDARD_ERRORS * error)

    @property
    def gap(self) -> str:
        """Explain why the two costs do not support a comparison, or return "" if they do."""
        if self.is_callee:
            return "included in its caller's row"
        if isinstance(self.old, str) or isinstance(self.new, str):
            if self.old == self.new:
                return f"{self.old} in both"
            sides = (self.old, "OLD"), (self.new, "NEW")
            return ", ".join(
                f"{cause} in {file}" for cause, file in sides if isinstance(cause, str)
            )
        min_runs, file = min((self.old.measured, "OLD"), (self.new.measured, "NEW"))
        if round(min_runs) < MIN_RUNS:
            return f"only {min_runs:.0f} measured runs in {file}"
        if self._is_unresolved and self.event.partition(":")[0] in _NEVER_ZERO:
            return "too small to resolve"
        return "fewer programs in NEW" if self.new.programs < self.old.programs else ""

    def evaluate(self, limit: float) -> tuple[bool, str]:
        """Return whether the change fails a limit in percent, and a comment."""
        if self.percent is None:
            return False, ""
        # Rounded, so that an increase of exactly the limit passes.
        increase, (old, new) = round(self.percent, 6), self.costs
        error = old.error + new.error
        if self._is_unresolved:
            return False, "" if self.gap else "below resolution"
        comment = ""
        if 0 < abs(new.per_run - old.per_run) <= error:
            comment = "below resolution"
        elif self.noise and abs(increase) <= self.noise + self._to_percent(error):
            comment = "within noise"
        if increase > limit and not comment:
            return True, f"above {limit:g}%"
        if self.noise > _MAX_NOISE_FACTOR * limit and increase + self.noise > limit:
            return True, f"too noisy for a limit of {limit:g}%"
        if increase > _MAX_NOISE_FACTOR * limit:
            return True, f"above {limit:g}%"
        return False, comment

    @property
    def _is_unresolved(self) -> bool:
        error = sum(cost.error for cost in self.costs)
        return error > 0 and all(cost.per_run <= error for cost in self.costs)

    def _to_percent(self, amount: float) -> float:
        base = self.costs[0].per_run
        return 100 * amount / base if base else math.inf if amount else 0.0


def find_changes(
    old: Sequence[SavedLine], new: Sequence[SavedLine], events: Sequence[str] = ()
) -> Iterator[Change]:
    """Yield a change for each program and each of `events`, or else each event that has a cost."""
    old_callees, new_callees = _find_callee_ids(old), _find_callee_ids(new)
    for name, detail, before, after in _match_programs(old, new):
        is_callee = all(
            lines and all(line.prog_id in callee_ids for line in lines)
            for lines, callee_ids in ((before, old_callees), (after, new_callees))
        )
        owners = tuple(dict.fromkeys(e.prog_owner for e in before + after if e.prog_owner))
        labels = dict.fromkeys(events or [line.label for line in before + after if line.count])
        old_labels = {line.label for line in before if line.count}
        for event in labels or [TIME]:
            # A program of OLD without any cost is not exempt, since nothing of it is compared.
            required = bool(before) and (bool(events) or event in old_labels or not old_labels)
            costs = _merge_costs(before, event), _merge_costs(after, event)
            yield Change(name, detail, owners, event, *costs, required and not is_callee, is_callee)


def _find_callee_ids(lines: Sequence[SavedLine]) -> set[int | None]:
    """Return the ids of the programs whose cost is in the row of a caller in the same file.

    A file does not name the callers. A callee has no run count, and a tail call requires both
    programs to have the same type. Files of 0.1.0 have no types, and any row may be a caller's.
    """
    measured = [line for line in lines if line.count]
    types = {line.prog_type for line in measured if line.includes or line.prog_type is None}
    if types:
        types.add("ext")  # An extension replaces a function in a program of any type.
    uncounted_ids = {
        line.prog_id
        for line in lines
        if line.prog_type in types
        and (line.value is None if line.event == "runs" else line.value and line.label == TIME)
    }
    return uncounted_ids - {line.prog_id for line in measured}


def _match_programs(
    old: Sequence[SavedLine], new: Sequence[SavedLine]
) -> Iterator[tuple[str, str, list[SavedLine], list[SavedLine]]]:
    """Yield each program's name, detail, old lines and new lines."""
    for name, (before, after) in _group_lines(old, new, ["prog_name"]):
        fields = [
            field for field in ("prog_type", "prog_owner") if _should_split_by(before, after, field)
        ]
        for detail, sides in _group_lines(before, after, fields):
            yield name, detail, *sides


def _group_lines(
    old: Sequence[SavedLine], new: Sequence[SavedLine], fields: Sequence[str]
) -> list[tuple[str, tuple[list[SavedLine], list[SavedLine]]]]:
    groups = defaultdict[str, tuple[list[SavedLine], list[SavedLine]]](lambda: ([], []))
    for side, lines in enumerate((old, new)):
        for line in lines:
            groups[", ".join(filter(None, [getattr(line, f) for f in fields]))][side].append(line)
    return sorted(groups.items())


def _should_split_by(old: Sequence[SavedLine], new: Sequence[SavedLine], field: str) -> bool:
    """Return whether `field` varies within a file, and is comparable between the files."""
    before, after = ({getattr(line, field) for line in lines} for lines in (old, new))
    return max(len(before), len(after)) > 1 and (before == after or all(before | after))


def _merge_costs(lines: Sequence[SavedLine], event: str) -> SavedCost | str:
    """Merge a program's lines for an event, weighted by runs, or explain why none has a cost."""
    parts = [(line, count) for line in lines if line.label == event and (count := line.count)]
    total = sum_counts([count for _, count in parts])
    if total is None or total.per_run is None:
        if any(line.count for line in lines):
            return "not counted"
        if any(line.value and line.label == TIME for line in lines):
            return "only sampled"
        return "no runs counted" if lines else "missing"
    if not (total.amount or total.error) and event.partition(":")[0] in _NEVER_ZERO:
        return "counted 0"
    error = math.hypot(*(line.standard_error * count.runs for line, count in parts))
    programs = len({line.prog_id for line, _ in parts})
    return SavedCost(
        total.per_run, total.error / total.runs, error / total.runs, total.measured, programs
    )
