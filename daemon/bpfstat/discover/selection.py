"""Matches programs against a measurement's selectors."""

import time
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from ..config.event import Group
from ..config.selectors import Selector, SelectorKind
from ..config.settings import MeasurementConfig
from ..model.program import Program
from .finders.pins import get_pinned_program


class ProbePolicy(NamedTuple):
    events: tuple[Group, ...]
    named: bool = False  # selected by a selector that is not a pattern
    by_identity: bool = False  # selected by its id or pin
    attach_immediately: bool = False  # attach without waiting for its loader to finish
    ignore_budget: bool = False  # probe even if the trampoline alone exceeds the budget


class Selection:
    def __init__(
        self, measurement: MeasurementConfig, get_owner: Callable[[int], str | None]
    ) -> None:
        """`get_owner` returns None until the program's owner has been searched for."""
        self._measurement, self._get_owner = measurement, get_owner
        self._created_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        selectors = [selector for rule in measurement.rules for selector in rule.selectors]
        self.unmatched = dict.fromkeys(selectors)  # by any program so far
        exclusions = (*measurement.exclude, *measurement.forbidden)
        self._pins = {s.pin for s in (*exclusions, *selectors) if s.pin}
        self._excludes_owners = any(s.kind is SelectorKind.OWNER for s in exclusions)
        self._forbids_owners = any(s.kind is SelectorKind.OWNER for s in measurement.forbidden)
        self.uses_owners = self._excludes_owners or any(
            s.kind is SelectorKind.OWNER for s in selectors
        )
        self._pinned: dict[Path, int] = {}
        # Entries are (rule index, selector). Scripts pass hundreds of ids, so those are indexed.
        self._by_id: dict[int, list[tuple[int, Selector]]] = {}
        self._others: list[tuple[int, Selector]] = []
        for index, rule in enumerate(measurement.rules):
            for selector in rule.selectors:
                is_id = selector.kind is SelectorKind.ID
                entries = self._by_id.setdefault(int(selector.value), []) if is_id else self._others
                entries.append((index, selector))

    def update_pins(self) -> bool:
        """Read the program id of each pin, and return whether any has changed."""
        pinned = {path: i for path in self._pins if (i := get_pinned_program(path))}
        changed, self._pinned = pinned != self._pinned, pinned
        return changed

    def get_policy(self, program: Program) -> ProbePolicy | None:
        candidates = sorted([*self._by_id.get(program.id, ()), *self._others], key=itemgetter(0))
        matches = [(index, s) for index, s in candidates if self._matches(s, program)]
        selectors = [selector for _, selector in matches]
        for selector in selectors:
            self.unmatched.pop(selector, None)
        if not matches or self.excludes(program):
            return None
        if self._excludes_owners and self._get_owner(program.id) is None:
            return None
        events = self._measurement.rules[matches[0][0]].events
        if self._measurement.is_client:
            return ProbePolicy(events)
        named = any(not s.is_pattern for s in selectors)
        # A program loaded later into the same pin is not the one that the user selected.
        by_identity = any(s.by_identity for s in selectors) and program.loaded_at < self._created_at
        # `all` and type selectors also match unrelated programs, whose loading must not fail.
        is_specific = any(s.kind is not SelectorKind.TYPE and s.value != "*" for s in selectors)
        return ProbePolicy(
            events,
            named=named,
            by_identity=by_identity,
            attach_immediately=by_identity
            or (is_specific and self._measurement.catch_new_programs),
            ignore_budget=named or self._measurement.probe_hot_programs,
        )

    def excludes(self, program: Program) -> bool:
        return any(self._matches(s, program) for s in self._measurement.exclude)

    def forbids(self, program: Program) -> bool:
        return any(self._matches(s, program) for s in self._measurement.forbidden)

    def is_hidden(self, program: Program) -> bool:
        """Return whether `program` must be left out of a profile."""
        return self.excludes(program) or self.forbids(program)

    def may_be_hidden(self, program: Program) -> bool:
        """Return whether an `owner:` exclusion might match `program` if its owner were known.

        The daemon's exclusions also cover a program whose owner has exited or was not found.
        """
        if not self._excludes_owners:
            return False
        owner = self._get_owner(program.id)
        return owner is None or (self._forbids_owners and not owner)

    def _matches(self, selector: Selector, program: Program) -> bool:
        owner = self._get_owner(program.id) if selector.kind is SelectorKind.OWNER else None
        return not program.own and selector.matches(program, self._pinned, owner or "")
