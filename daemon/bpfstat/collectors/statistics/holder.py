"""Keeps programs loaded until the next reading, so that their last runs can be read."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress

from bpfskel import loaded
from bpfskel.native import Descriptor

from ...limits import require_spare_descriptors


class ProgramHolder(dict[int, Descriptor]):
    def hold_programs(self, program_ids: Iterable[int]) -> None:
        for program_id in set(program_ids) - self.keys():
            with suppress(OSError), ExitStack() as stack:
                program = loaded.open_by_id(loaded.ObjectKind.PROGRAM, program_id)
                require_spare_descriptors(stack.enter_context(program).fd)
                self[program_id] = program
                stack.pop_all()

    def release_programs(self) -> set[int]:
        program_ids = set(self)
        while self:
            self.popitem()[1].close()
        return program_ids
