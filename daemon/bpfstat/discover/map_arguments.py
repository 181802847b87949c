"""Determines the map argument of a helper call from translated instructions."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

import numpy as np

INSTRUCTION = np.dtype([("code", "u1"), ("registers", "u1"), ("offset", "i2"), ("imm", "i4")])
AMBIGUOUS = 0  # No map has this id.

_CLASS, _JMP, _JMP32, _ST, _STX = 0x07, 0x05, 0x06, 0x02, 0x03
_CALL, _EXIT, _GOTO, _LONG_GOTO, _INDIRECT_GOTO = 0x85, 0x95, 0x05, 0x06, 0x0D
_LOAD_64, _MOVE_64, _READ_64, _WRITE_64, _ATOMICS = 0x18, 0xBF, 0x79, 0x7B, (0xC3, 0xDB)
_PSEUDO_MAP, _PSEUDO_CALL, _TAIL_CALL, _FRAME_POINTER = 1, 1, 12, 10
_MAX_STEPS = 20_000

# The verifier replaces most calls with those of the map type's own functions, so these patterns
# match kernel functions and not the names in bpf_helpers.h.
_MAP_IN_R1 = re.compile(
    r"_(lookup|lookup_percpu|update|delete|push|pop|peek)_elem|_for_each_\w+_elem|_storage_(get|del)"
    r"|_ringbuf_(output|query|reserve|drain|submit$|discard$)|xdp_redirect_map|perf_event_read"
    r"|current_task_under_cgroup"
)
_MAP_IN_R2 = re.compile(
    r"event_output|get_stackid|(sk|msg)_redirect_(map|hash)|sock_(map|hash)_update$"
    r"|select_reuseport|skb_under_cgroup"
)
_MAP_IN_DYNPTR = re.compile(r"_ringbuf_(submit|discard)_dynptr")


class Instructions:
    """A program's instructions as the kernel dumps them, with map ids instead of pointers.

    `resolve_helper` maps a call's immediate to the name of the kernel function.
    """

    def __init__(self, translated: bytes, resolve_helper: Callable[[int], str]) -> None:
        self._instructions = np.frombuffer(translated, INSTRUCTION)
        self._resolve_helper = resolve_helper

    def __len__(self) -> int:
        return len(self._instructions)

    def find_calls(self, start: int, end: int) -> dict[int, int | None]:
        """Return each call's immediate by its index, or None if it calls a subprogram."""
        instructions = self._instructions[start:end]
        return {
            start + index: None if registers >> 4 == _PSEUDO_CALL else imm
            for index in np.flatnonzero(instructions["code"] == _CALL).tolist()
            for _, registers, _, imm in [instructions[index].item()]
            if registers or imm != _TAIL_CALL
        }

    def find_map(self, call: int) -> int | None:
        """Return the id of the call's map, AMBIGUOUS, or None if its helper takes no map."""
        name = self.get_callee(call)
        if _MAP_IN_R1.search(name):
            return self._trace_register(call, 1)
        if _MAP_IN_R2.search(name):
            return self._trace_register(call, 2)
        return AMBIGUOUS if _MAP_IN_DYNPTR.search(name) else None

    def get_callee(self, call: int) -> str:
        imm = self.find_calls(call, call + 1).get(call)
        return "" if imm is None else self._resolve_helper(imm)

    def _trace_register(self, call: int, register: int) -> int:
        """Trace `register` backwards on all paths. Return the map id if unique, else AMBIGUOUS.

        A location is a register number, or the (negative) offset of a stack slot.
        """
        map_ids, pending = set[int](), [(call, register)]
        seen = set(pending)
        while pending:
            successor, location = pending.pop()
            if not (predecessors := self._get_predecessors(successor)) or len(seen) > _MAX_STEPS:
                return AMBIGUOUS
            for index in predecessors:
                code, registers, _, imm = self._instructions[index].item()
                if code == _LOAD_64 and registers == _PSEUDO_MAP << 4 | location and location >= 0:
                    map_ids.add(imm)
                elif (source := self._find_source(index, location)) is None:
                    return AMBIGUOUS
                elif (index, source) not in seen:
                    seen.add((index, source))
                    pending.append((index, source))
        return map_ids.pop() if len(map_ids) == 1 else AMBIGUOUS

    def _find_source(self, index: int, location: int) -> int | None:
        """Return where `location` is copied from at `index`, or None if it is computed there."""
        code, registers, offset, _ = self._instructions[index].item()
        target, source, opcode_class = registers & 0xF, int(registers >> 4), code & _CLASS
        if code == _CALL and 0 <= location <= 5:
            # A submitted or discarded record is attributed to the ring buffer that reserved it.
            return 1 if location == 0 and self.get_callee(index) == "bpf_ringbuf_reserve" else None
        if code in _ATOMICS and location in (0, source):
            return None
        if opcode_class in (_ST, _STX):
            if location < 0 and target == _FRAME_POINTER and location <= offset < location + 8:
                return source if code == _WRITE_64 else None
            return location
        # The second half of a 64-bit load has the code 0.
        if not code or opcode_class in (_JMP, _JMP32) or target != location:
            return location
        if code == _MOVE_64 and not offset:
            return source
        return int(offset) if code == _READ_64 and source == _FRAME_POINTER else None

    def _get_predecessors(self, index: int) -> list[int]:
        """Return the predecessors of instruction `index`. A function's entry has none."""
        if self._jump_sources is None:
            return []
        terminators = _EXIT, _GOTO, _LONG_GOTO
        falls_through = index > 0 and self._instructions["code"][index - 1] not in terminators
        return [index - 1] * falls_through + self._jump_sources.get(index, [])

    @cached_property
    def _jump_sources(self) -> dict[int, list[int]] | None:
        """Return the jumps to each instruction, or None if some jump's target is computed."""
        codes = self._instructions["code"]
        if (codes == _INDIRECT_GOTO).any():
            return None
        is_jump = np.isin(codes & _CLASS, (_JMP, _JMP32)) & ~np.isin(codes, (_CALL, _EXIT))
        jumps, indexes = self._instructions[is_jump], np.flatnonzero(is_jump)
        distances = np.where(jumps["code"] == _LONG_GOTO, jumps["imm"], jumps["offset"])
        sources = defaultdict(list)
        for index, target in zip(indexes.tolist(), (indexes + 1 + distances).tolist(), strict=True):
            sources[target].append(index)
        return sources
