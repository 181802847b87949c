"""Loads libbpf and libc, and converts their errors to exceptions."""

import ctypes
import logging
import mmap
import os
import weakref
from ctypes import c_char, c_char_p, c_int, c_long, c_size_t, c_void_p
from functools import cache

from .closing import Closing

LIBBPF = "libbpf.so.1"

log = logging.getLogger("libbpf")
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = c_long

# ctypes assumes an int result unless `restype` is set.
_RESULT_TYPES = {
    c_void_p: """bpf_object__open_file bpf_object__btf bpf_object__next_program
        bpf_object__next_map bpf_map__initial_value btf__load_vmlinux_btf
        btf__load_from_kernel_by_id btf__type_by_id btf__raw_data bpf_program__insns
        bpf_program__attach_kprobe bpf_program__attach_uprobe""",
    c_char_p: "bpf_program__name bpf_map__name btf__name_by_offset",
}


class LibraryError(Exception):
    """libbpf is missing or too old."""


def _log_message(_level: int, template: bytes, arguments: int) -> int:
    text = ctypes.create_string_buffer(4096)
    libc.vsnprintf(text, c_size_t(len(text)), template, c_void_p(arguments))
    log.debug("%s", decode_text(text.value).rstrip())
    return 0


_log_callback = ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)(_log_message)


@cache
def get_libbpf() -> ctypes.CDLL:
    """Load the library. It logs only if the `libbpf` logger is at debug level at the first call."""
    try:
        library = ctypes.CDLL(LIBBPF, use_errno=True)
    except OSError as error:
        raise LibraryError(str(error)) from error
    if (library.libbpf_major_version(), library.libbpf_minor_version()) < (1, 1):
        raise LibraryError(f"{LIBBPF} is older than 1.1")
    for result_type, names in _RESULT_TYPES.items():
        for name in names.split():
            getattr(library, name).restype = result_type
    library.libbpf_set_print(_log_callback if log.isEnabledFor(logging.DEBUG) else None)
    return library


@cache
def get_libbpf_holding_gil() -> ctypes.PyDLL:
    """Return a handle that keeps the GIL, whose release adds a quarter to the shortest calls."""
    get_libbpf()
    return ctypes.PyDLL(LIBBPF)


def release_free_memory() -> None:
    """Call malloc_trim: free() releases only the top of the heap, so RSS stays at its peak."""
    libc.malloc_trim(c_size_t(0))


def decode_text(text: bytes) -> str:
    return text.decode(errors="replace")


def check_result(result: int) -> int:
    """Return a libbpf result, which is a negated errno on failure."""
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def _get_last_error() -> OSError:
    error_code = ctypes.get_errno()
    return OSError(error_code, os.strerror(error_code))


def check_libc_result(result: int) -> int:
    """Return a libc result, which is -1 on failure."""
    if result == -1:
        raise _get_last_error()
    return result


def check_pointer(address: int | None) -> c_void_p:
    """Return a libbpf pointer, which is null on failure."""
    if not address:
        raise _get_last_error()
    return c_void_p(address)


class Descriptor(Closing):
    """The sole owner of a file descriptor."""

    def __init__(self, fd: int) -> None:
        self.fd = check_result(fd)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def map_memory(self, size: int) -> memoryview:
        """Map the object's memory, which holds a reference until its last view is freed."""
        # Python's own mmap would hold a second descriptor.
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, c_size_t(size), protection, mmap.MAP_SHARED, self.fd, c_long(0))
        check_libc_result(address)
        memory = (c_char * size).from_address(address)
        weakref.finalize(memory, libc.munmap, c_void_p(address), c_size_t(size)).atexit = False
        return memoryview(memory).cast("B")
