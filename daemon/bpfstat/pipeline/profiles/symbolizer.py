"""Turns the call chains of samples into stacks of lines, maps and kernel functions."""

import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from ...discover.kallsyms import KernelSymbols
from ...discover.program_code import ProgramCode
from ...model.profile import UNKNOWN_FUNCTION, UNKNOWN_LOCATION, Stack, Weight
from ...model.program import Program
from ..classify import Hits

log = logging.getLogger(__name__)

ProgramStacks = Mapping[Program, Mapping[Stack, Weight]]

_HAS_LINK_REGISTER = os.uname().machine == "aarch64"
_MAX_CODE_BYTES, _MAX_NAMES = 32 << 20, 1 << 15
_LIFETIME_SECONDS = 600
_INTERRUPT_ENTRIES = "asm_sysvec_", "asm_common_interrupt", "asm_fred_entry", "el1h_64_irq"


class Symbolizer:
    """Reads nothing until a sample needs it."""

    def __init__(self) -> None:
        self._code: dict[int, ProgramCode] = {}  # The least recently used comes first.
        self._code_bytes = 0
        self._names: dict[int, str] = {}
        self._expires_at = time.monotonic() + _LIFETIME_SECONDS

    @property
    def has_expired(self) -> bool:
        """Replacing an old one frees its memory, and finds the symbols of new modules."""
        return time.monotonic() > self._expires_at

    def preload(self, programs: Iterable[Program]) -> None:
        """Read programs now, in case they are unloaded before their first samples are read."""
        for program in programs:
            if not program.own and (code := self._get_code(program)):
                code.read_map_names()

    def forget_programs(self, programs: Iterable[Program]) -> None:
        for program in programs:
            self._evict_code(program.id)

    def symbolize_stacks(self, hits: Hits, programs: Mapping[int, Program]) -> ProgramStacks:
        # Most chains repeat, so they are summed before anything is looked up.
        sums = defaultdict[int, dict[bytes, Weight]](dict)
        for program_id, chain, amount in zip(
            hits.programs.tolist(), hits.stacks.as_bytes(), hits.amounts.tolist(), strict=True
        ):
            Weight(1, amount).add_to(sums[program_id], chain)
        by_program: dict[Program, dict[Stack, Weight]] = {}
        for program_id, chains in sums.items():
            if (program := programs.get(program_id)) and not program.own:
                code, stacks = self._get_code(program), by_program.setdefault(program, {})
                for chain, weight in chains.items():
                    weight.add_to(stacks, self._build_stack(code, memoryview(chain).cast("Q")))
        return by_program

    def _build_stack(self, code: ProgramCode | None, chain: Sequence[int]) -> Stack:
        if not code:
            return Stack((UNKNOWN_LOCATION,))
        # A return address can belong to the next line, whereas the byte before it is the call's.
        frames = [chain[0], *(address - 1 for address in chain[1:])]
        if _HAS_LINK_REGISTER and len(frames) > 1 and not self._is_caller(code, *frames[:3]):
            del frames[1]
        inside = [depth for depth, address in enumerate(frames) if code.contains_address(address)]
        if not inside:  # An unwinder that follows frame pointers has skipped the program.
            return Stack((UNKNOWN_LOCATION,), None, (self._get_name(frames[0]),))
        calls = tuple(code.locate(frames[depth]) for depth in reversed(inside))
        if not (kernel := [self._get_name(address) for address in reversed(frames[: inside[0]])]):
            return Stack(calls)
        if kernel[0].startswith(_INTERRUPT_ENTRIES):
            return Stack(calls, None, ("(interrupts)", *kernel))
        helper, map_name = code.resolve_call(frames[inside[0]])
        # A helper is missing from the chain once it has jumped to another function.
        if helper and helper != kernel[0]:
            kernel.insert(0, helper)
        return Stack(calls, map_name, tuple(kernel))

    def _is_caller(self, code: ProgramCode, leaf: int, link: int, saved: int = 0) -> bool:
        """Return whether the link register adds a frame, as it does in a function without one."""
        return not (
            code.contains_address(leaf)
            or link == saved
            or self._get_name(link) == self._get_name(leaf)
        )

    def _get_name(self, address: int) -> str:
        if address not in self._names:
            if len(self._names) >= _MAX_NAMES:
                self._names.clear()
            self._names[address] = sys.intern(self._symbols.get_name(address) or UNKNOWN_FUNCTION)
        return self._names[address]

    @cached_property
    def _symbols(self) -> KernelSymbols:
        return KernelSymbols()

    def _get_code(self, program: Program) -> ProgramCode | None:
        try:
            code = self._evict_code(program.id) or ProgramCode(
                program.id, program.name, self._symbols
            )
        except OSError as error:
            log.debug("cannot read the code of program %d: %s", program.id, str(error))
            return None
        while self._code and self._code_bytes + code.size > _MAX_CODE_BYTES:
            self._evict_code(next(iter(self._code)))
        self._code[program.id] = code
        self._code_bytes += code.size
        return code

    def _evict_code(self, program_id: int) -> ProgramCode | None:
        if code := self._code.pop(program_id, None):
            self._code_bytes -= code.size
        return code
