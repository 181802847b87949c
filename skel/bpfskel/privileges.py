"""Drops a process's privileges permanently, and reads the groups of a socket's peer."""

import itertools
import os
import signal
import socket
from contextlib import suppress
from ctypes import byref, c_uint32, c_ulong, sizeof

from .native import check_libc_result, libc

NOBODY = 65534

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 1, 4, 24, 38
_CAPABILITY_VERSION_3 = 0x20080522
_SO_PEERGROUPS = 59
_NGROUPS_MAX = 65536


def drop_privileges() -> None:
    """Switch to the user `nobody` if permitted, and always drop every capability.

    Call this before any thread starts, because capabilities belong to a thread.
    """
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    # The loop fails after the last capability, or immediately without CAP_SETPCAP. no_new_privs
    # then prevents acquiring capabilities from the bounding set.
    with suppress(OSError):
        for capability in itertools.count():
            _prctl(_PR_CAPBSET_DROP, capability)
    # These need CAP_SETGID and CAP_SETUID, which a container may lack.
    with suppress(PermissionError):
        os.setgroups([])
        os.setresgid(NOBODY, NOBODY, NOBODY)
    with suppress(PermissionError):
        os.setresuid(NOBODY, NOBODY, NOBODY)
    # The three sets take two words each. The ambient set is cleared along with them.
    check_libc_result(libc.capset((c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (c_uint32 * 6)()))
    # Other processes of the same user must not read this one's memory.
    _prctl(_PR_SET_DUMPABLE, 0)
    # A change of credentials clears this, so it comes last.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def get_peer_groups(fd: int) -> list[int]:
    """`socket.getsockopt` reads at most 256 groups, and directory service users can have more."""
    groups = (c_uint32 * _NGROUPS_MAX)()
    size = c_uint32(sizeof(groups))
    check_libc_result(libc.getsockopt(fd, socket.SOL_SOCKET, _SO_PEERGROUPS, groups, byref(size)))
    return groups[: size.value // sizeof(c_uint32)]


def _prctl(option: int, value: int) -> None:
    check_libc_result(libc.prctl(option, c_ulong(value), c_ulong(0), c_ulong(0), c_ulong(0)))
