"""Converts the verifier's log to an error message."""

import ctypes
import mmap
import os

from .closing import Closing
from .native import decode_text

_MAX_LINES = 4
_STATISTICS = ("processed ", "verification time", "stack depth")


class LoadError(OSError):
    """The kernel refused a program. The message ends with the last lines of the verifier's log."""


class Log(Closing):
    size = 8 << 20

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, self.size)  # Pages are allocated only when written.
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def close(self) -> None:
        self._memory.close()

    def check_result(self, result: int, name: str) -> int:
        """Return the result of loading `name`, or raise LoadError if it is a negated errno."""
        if result >= 0:
            return result
        lines = decode_text(self._memory[: self._memory.find(b"\0")]).splitlines()
        self._memory[0] = 0  # A later load may fail before the verifier writes to the log.
        relevant = [line for line in lines if line.strip() and not line.startswith(_STATISTICS)]
        cause = filter(None, (os.strerror(-result), " | ".join(relevant[-_MAX_LINES:])))
        raise LoadError(-result, f"loading {name}: {': '.join(cause)}")
