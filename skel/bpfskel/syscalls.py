"""System calls that `os` lacks where Python was built for an old glibc, as portable builds are."""

from ctypes import c_long

from .native import check_libc_result, libc

_PIDFD_OPEN = 434  # on x86-64 and arm64 alike
_MFD_CLOEXEC = 1


def pidfd_open(pid: int) -> int:
    return check_libc_result(libc.syscall(c_long(_PIDFD_OPEN), c_long(pid), c_long(0)))


def memfd_create(name: str) -> int:
    return check_libc_result(libc.memfd_create(name.encode(), _MFD_CLOEXEC))
