"""Resolves addresses in a program's machine code to functions, source lines and maps."""

import platform
import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate

import numpy as np

from bpfskel import loaded
from bpfskel.btf import Btf
from bpfskel.loaded import ObjectKind

from ..model.profile import UNKNOWN_MAP, Location, MapName
from .kallsyms import KernelSymbols
from .map_arguments import AMBIGUOUS, Instructions
from .maps.names import Definitions, get_declared_name

_LINE_INFO = np.dtype([("instruction", "u4"), ("file", "u4"), ("text", "u4"), ("position", "u4")])
_COLUMN_BITS = 10
_MAX_TEXT_LENGTH = 200  # bounds a profile's memory, since BTF does not limit line length


class ProgramCode:
    """A copy of one program's code. It holds no descriptor, so it keeps nothing loaded."""

    def __init__(self, program_id: int, name: str, symbols: KernelSymbols) -> None:
        names, self._strings = list[str](), b""
        self._definitions: Definitions = {}
        with loaded.open_by_id(ObjectKind.PROGRAM, program_id) as program:
            info, dump = loaded.get_program_info(program.fd), loaded.dump_program(program.fd)
            if info.btf_id:
                with Btf.from_id(info.btf_id) as btf:
                    type_ids = loaded.get_function_types(program.fd)
                    names = [btf.get_prototype(type_id).name for type_id in type_ids]
                    self._strings, self._definitions = btf.get_strings(), btf.get_map_definitions()
        names = names or [name, *(f"subprogram_{n}" for n in range(1, len(info.code)))]
        # Each entry is (start address, end address, offset in the JIT dump, name).
        offsets = accumulate((end - start for start, end in info.code), initial=0)
        self._functions = sorted(
            (*span, offset, function)
            for span, offset, function in zip(info.code, offsets, names, strict=False)
        )
        self._starts = [start for start, *_ in self._functions]
        self._call_base = symbols.get_address("__bpf_call_base") or 0
        self._instructions = Instructions(
            dump.translated, lambda imm: symbols.get_name(self._call_base + imm) or ""
        )
        self._jited, self._lines = dump.jited, np.frombuffer(dump.line_info, _LINE_INFO)
        # Subprograms are allocated separately, so the records are not sorted by address.
        addresses = np.frombuffer(dump.line_addresses, np.uint64)
        self._order = np.argsort(addresses, kind="stable")
        self._addresses = addresses[self._order]
        self._maps: dict[int, MapName] = {}
        self._calls: dict[int, tuple[str, MapName | None]] = {}
        self._locations: dict[int, Location] = {}  # by rank of the line record
        self.size = sum(map(len, (*dump, self._strings)))

    def contains_address(self, address: int) -> bool:
        index = bisect_right(self._starts, address)
        return index > 0 and address < self._functions[index - 1][1]

    def locate(self, address: int) -> Location:
        start, _, _, function = self._find_function(address)
        # Compiler-generated code has line 0, and is attributed to the preceding line.
        for rank in range(self._find_rank(address), self._find_rank(start - 1), -1):
            if rank in self._locations:
                return self._locations[rank]
            _, file, text, position = self._lines[self._order[rank]].item()
            if line := position >> _COLUMN_BITS:
                source = " ".join(self._get_string(text).split())[:_MAX_TEXT_LENGTH]
                path = self._get_string(file)[-_MAX_TEXT_LENGTH:]
                return self._locations.setdefault(rank, Location(function, path, line, source))
        return Location(function, offset=address - start)

    def resolve_call(self, address: int) -> tuple[str, MapName | None]:
        """Return the helper, or "", and the map of the call whose last byte is at `address`."""
        if address not in self._calls:
            calls = self._find_calls(address)
            helpers = {self._instructions.get_callee(call) for call in calls}
            maps = {self._instructions.find_map(call) for call in calls}
            map_id = AMBIGUOUS if len(maps) > 1 else next(iter(maps), None)
            self._calls[address] = (
                helpers.pop() if len(helpers) == 1 else "",
                None if map_id is None else self._get_map_name(map_id),
            )
        return self._calls[address]

    def read_map_names(self) -> None:
        """Resolve all calls' map names now, since a map may be freed before its call is sampled."""
        for call in self._instructions.find_calls(0, len(self._instructions)):
            self._get_map_name(self._instructions.find_map(call) or AMBIGUOUS)

    def _get_string(self, offset: int) -> str:
        return self._strings[offset : self._strings.index(0, offset)].decode(errors="replace")

    def _find_function(self, address: int) -> tuple[int, int, int, str]:
        return self._functions[bisect_right(self._starts, address) - 1]

    def _find_rank(self, address: int) -> int:
        """Return the index, in address order, of the line record that covers `address`."""
        return int(self._addresses.searchsorted(np.uint64(address), "right")) - 1

    def _find_calls(self, address: int) -> list[int]:
        """Return the translated calls that may have been compiled to the code at `address`.

        The kernel relates the two only by line records. Within a record, or within a program that
        has none, the nth call in one is the nth call in the other.
        """
        start, end, offset, _ = self._find_function(address)
        if (rank := self._find_rank(address)) >= 0:
            record = int(self._order[rank])
            bounds = self._lines["instruction"][record : record + 2].tolist()
            bounds.append(len(self._instructions))
            low = max(int(self._addresses[rank]), start)
            high = min([*self._addresses[rank + 1 : rank + 2].tolist(), end])
            calls = self._instructions.find_calls(bounds[0], bounds[1])
            spans = [(low, high, offset + low - start)]
        else:
            calls = self._instructions.find_calls(0, len(self._instructions))
            spans = sorted((entry[:3] for entry in self._functions), key=lambda span: span[2])
        helpers = {index: self._call_base + imm for index, imm in calls.items() if imm is not None}
        if platform.machine() == "x86_64":
            expected, find_returns = list(helpers), _find_x86_returns
        else:
            expected, find_returns = list(calls), _find_arm64_returns
        returns = [
            pc
            for low, high, position in spans
            for pc in find_returns(self._jited[position : position + high - low], low, helpers)
        ]
        if len(returns) != len(expected):
            return list(helpers)
        return [call for call, pc in zip(expected, returns, strict=True) if pc == address + 1]

    def _get_map_name(self, map_id: int) -> MapName:
        """No helper takes a program array, so opening the map has no side effect."""
        if map_id == AMBIGUOUS:
            return UNKNOWN_MAP
        if map_id not in self._maps:
            name = ""
            with suppress(OSError), loaded.open_by_id(ObjectKind.MAP, map_id) as descriptor:
                info = loaded.get_map_info(descriptor.fd)
                name = get_declared_name(info, self._definitions) or info.name
            self._maps[map_id] = MapName(name or f"unnamed_{map_id}", map_id)
        return self._maps[map_id]


def _find_x86_returns(code: bytes, start: int, helpers: Mapping[int, int]) -> list[int]:
    """Return the return addresses of the calls to helpers, which their targets identify."""
    targets = set(helpers.values())
    return [
        start + call.start() + 5
        for call in re.finditer(b"\xe8(?=(....))", code, re.DOTALL)
        if start + call.start() + 5 + int.from_bytes(call[1], "little", signed=True) in targets
    ]


def _find_arm64_returns(code: bytes, start: int, helpers: Mapping[int, int]) -> list[int]:
    """Return the return addresses of all BL and BLR instructions."""
    words = np.frombuffer(code, "<u4", len(code) // 4)
    is_call = (words >> 26 == 0x25) | (words & 0xFFFFFC1F == 0xD63F0000)
    return [start + 4 * index + 4 for index in np.flatnonzero(is_call).tolist()]
