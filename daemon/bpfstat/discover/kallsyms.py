"""Resolves kernel addresses to symbols, from /proc/kallsyms."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .resource_errors import suppress_unless_resource_error

_KALLSYMS = Path("/proc/kallsyms")
_DIGITS, _NAME_COLUMN = 16, 19
_CHUNK_BYTES = 1 << 18
_IS_HEX_DIGIT = np.array([byte in b"0123456789abcdef" for byte in range(256)])
# kallsyms has no sizes. This bound keeps code loaded later from resolving to a preceding symbol.
_MAX_FUNCTION_BYTES = 1 << 16


class KernelSymbols:
    """Keeps the symbols as raw text, since creating objects for 200,000 of them is slow."""

    def __init__(self, path: Path = _KALLSYMS, function_pattern: str | None = None) -> None:
        """With `function_pattern`, keep only the names of matching functions, which saves memory.

        The pattern need not cover a compiler's suffix, such as `.isra.0`.
        """
        symbol_pattern = re.compile(rf" [tT] (?:{function_pattern})(?:\.[\w.]+)?(?=\s)".encode())
        self._text = bytearray()
        boundaries = [np.array([2**64 - 1], np.uint64)]
        # A sandbox may hide the file.
        with suppress_unless_resource_error(), path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES) + file.readline():
                boundaries.append(_parse_lines(chunk)[0])
                if function_pattern is None:
                    self._text += chunk
                else:
                    for match in symbol_pattern.finditer(chunk):
                        self._text += chunk[match.start() - _DIGITS : match.end()] + b"\n"
        self._boundaries = np.sort(np.concatenate(boundaries))  # the addresses of all symbols
        addresses, offsets = _parse_lines(self._text)
        order = np.argsort(addresses, kind="stable")
        self._addresses, self._line_offsets = addresses[order], offsets[order].astype(np.uint32)

    def __iter__(self) -> Iterator[tuple[str, int, int]]:
        """Yield the name, address and next symbol's address of each symbol that is not hidden."""
        for index in np.flatnonzero(self._addresses).tolist():
            start = int(self._addresses[index])
            yield self._get_name(index), start, self._get_end(start)

    def get_name(self, address: int) -> str | None:
        """Return the function that contains `address`. Hidden symbols have address 0: no match."""
        index = int(self._addresses.searchsorted(np.uint64(address), "right")) - 1
        if index < 0 or not 0 < address - _MAX_FUNCTION_BYTES < int(self._addresses[index]):
            return None
        return self._get_name(index) if address < self._get_end(self._addresses[index]) else None

    def get_address(self, name: str) -> int | None:
        """Return the address of a symbol of the kernel itself, not of a module."""
        start = self._text.find(f" {name}\n".encode()) + 1 - _NAME_COLUMN
        return int(self._text[start : start + _DIGITS], 16) or None if start >= 0 else None

    def _get_name(self, index: int) -> str:
        start = int(self._line_offsets[index]) + _NAME_COLUMN
        line = self._text[start : self._text.index(b"\n", start)]
        return line.partition(b"\t")[0].decode(errors="replace")

    def _get_end(self, start: int) -> int:
        return int(self._boundaries[self._boundaries[:-1].searchsorted(np.uint64(start), "right")])


def _parse_lines(data: bytes | bytearray) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """Return each symbol's address, and the offset of its line in `data`."""
    text = np.frombuffer(data, np.uint8)
    offsets = np.concatenate(([0], np.flatnonzero(text == ord("\n")) + 1))
    # A module's name is not escaped, so a line can be the remainder of one.
    lines = offsets[:-1][np.diff(offsets) > _NAME_COLUMN]
    digits = np.ndarray(max(len(text) - _DIGITS, 0), f"V{_DIGITS}", text, strides=1)[lines]
    is_valid = _IS_HEX_DIGIT[digits.view(np.uint8)].reshape(-1, _DIGITS).all(axis=1)
    addresses = np.frombuffer(bytes.fromhex(digits[is_valid].tobytes().decode()), ">u8")
    return addresses.astype(np.uint64), lines[is_valid]
