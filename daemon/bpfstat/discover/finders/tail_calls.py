"""Finds the programs in program arrays, and their callers."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from bpfskel.closing import Closing
from bpfskel.programs import Link
from bpfskel.skeleton import Skeleton, get_enum_values, get_struct_layout

from ...model.program import Program
from ..iterators import ProgramIterator
from ..resource_errors import require_descriptors
from . import Finding, Findings, LabelKind, Programs


class TailCallFinder(Closing):
    """Loads its iterator lazily, at the first program array."""

    def __init__(self, iterator: ProgramIterator | None) -> None:
        self._iterator = iterator
        self._link: Link | None = None
        self._load_attempted = False

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None
            del self._cursor  # unmaps the array

    def prepare(self, added: Iterable[Program]) -> None:
        """Load the iterator early: on a slow host the load would exhaust a search's rate limit."""
        if not self._load_attempted and any(program.program_arrays for program in added):
            self._load_attempted = True
            with suppress(OSError):  # The search retries, and logs the error.
                self._load_iterator()

    def __call__(self, _requested: Programs, programs: Programs) -> Findings:
        if not self._iterator:
            raise OSError("program arrays cannot be read without an iterator")
        users, members = defaultdict(list), defaultdict(set)
        for program in programs.values():
            for array_id in program.program_arrays:
                users[array_id].append(program)
        if not users:
            return
        link, lengths = self._load_iterator(), self._iterator.read_program_arrays().values()
        batch_size = get_enum_values("prog_array", "slot_limit")["SLOTS_AT_ONCE"]
        for first_slot in range(0, max(lengths, default=0), batch_size):
            self._cursor["first_slot"] = first_slot
            slots = np.frombuffer(link.iterate(), get_struct_layout("prog_array", "slot_record"))
            for array_id, callee in slots.tolist():
                members[array_id].add(callee)
            yield None
        for array_id, candidates in users.items():
            entry_programs = [p for p in candidates if p.id not in members[array_id]] or candidates
            callers = tuple(p.id for p in entry_programs)
            for text in {f"tail_call:{p.name}" for p in entry_programs}:
                for callee in members[array_id]:
                    yield Finding(callee, LabelKind.ATTACHED, text, callers)

    def _load_iterator(self) -> Link:
        if not self._link:
            require_descriptors()
            layout = get_struct_layout("prog_array", "slot_cursor")
            with Skeleton("prog_array") as skeleton:
                cursor = skeleton.create_array("cursor", "bpfstat_cursor", layout)
                skeleton.load()
                with skeleton.get_program("bpfstat_slots") as program:
                    self._link, self._cursor = program.attach_iterator(), cursor
        return self._link
