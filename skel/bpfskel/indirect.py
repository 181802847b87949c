"""Resolves an IFUNC symbol to this machine's implementation, through the dynamic linker."""

import ctypes
import os
from contextlib import suppress
from ctypes import c_void_p
from pathlib import Path

from .native import libc
from .privileges import NOBODY


def resolve_ifunc_offset(library: Path, symbol: str, version: str | None) -> int | None:
    """Return the file offset, or None if `library` fails to load or does not contain the code."""
    read_fd, write_fd = os.pipe()
    if not (child_pid := os.fork()):
        # Loading a library runs its code, so an unprivileged child process does it.
        with suppress(BaseException):
            os.closerange(3, write_fd)
            os.closerange(write_fd + 1, os.sysconf("SC_OPEN_MAX"))
            if os.geteuid() == 0:
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
            os.write(write_fd, b"%d" % _resolve_offset(library, symbol, version))
        os._exit(0)
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        offset = pipe.read()
    os.waitpid(child_pid, 0)
    return int(offset) if offset else None


def _resolve_offset(library: Path, symbol: str, version: str | None) -> int:
    handle = c_void_p(ctypes.CDLL(str(library))._handle)
    lookup = libc.dlvsym if version else libc.dlsym
    lookup.restype = c_void_p
    address = lookup(handle, symbol.encode(), *([version.encode()] if version else []))
    for line in Path("/proc/self/maps").read_bytes().removesuffix(b"\n").split(b"\n"):
        address_range, _, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in address_range.split(b"-"))
        if start <= address < end and path == [os.fsencode(library)]:
            return int(address) - start + int(offset, 16)
    raise LookupError(symbol)
