"""Resolves CPU vendors' event names through libpfm4, if it is installed."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

from .perf import Attributes

_SUCCESS = 0
_KERNEL_LEVEL = 1  # PFM_PLM0
_OS_PERF_EVENT = 1
_CORE_PMU = 1
_PMU_ID_BOUND = 2048  # above PFM_PMU_MAX, which grows with each release
_PRESENT = 1
_EXCLUDE_KERNEL = 1 << 5


class _PmuInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("size", c_size_t),
        ("id", c_int),
        ("type", c_int),
        ("counts", c_int * 5),
        ("flags", c_uint32),
    )


class _Attr(ctypes.Structure):
    """libpfm's `perf_event_attr` may be longer than ours."""

    _fields_ = (("known", Attributes), ("rest", c_uint64 * 19))
    _anonymous_ = ("known",)


class _EncodeArgument(ctypes.Structure):
    _fields_ = (
        ("attr", ctypes.POINTER(_Attr)),
        ("full_name", c_void_p),
        ("size", c_size_t),
        ("results", c_int * 4),
    )


def is_available() -> bool:
    return _load_library() is not None


def encode_event(name: str) -> list[tuple[int, int, int, int]]:
    """Return type, config, config1 and config2 of `EVENT.UMASK` on each core PMU that has it."""
    library = _load_library()
    if library is None:
        return []
    encodings = []
    for pmu in _list_core_pmus(library):
        attr = _Attr()
        argument = _EncodeArgument(ctypes.pointer(attr))
        status = library.pfm_get_os_event_encoding(
            pmu + b"::" + name.encode(), _KERNEL_LEVEL, _OS_PERF_EVENT, ctypes.byref(argument)
        )
        # libpfm reads a trailing `.u` as a modifier, and the name then means something else.
        if status == _SUCCESS and not attr.flags & _EXCLUDE_KERNEL:
            encodings.append((attr.type, attr.config, attr.config1, attr.config2))
    return encodings


@cache
def _load_library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libpfm.so.4")
    except OSError:
        return None
    return library if library.pfm_initialize() == _SUCCESS else None


@cache
def _list_core_pmus(library: ctypes.CDLL) -> list[bytes]:
    names = []
    for pmu in range(_PMU_ID_BOUND):
        info = _PmuInfo()
        exists = library.pfm_get_pmu_info(pmu, ctypes.byref(info)) == _SUCCESS
        if exists and info.type == _CORE_PMU and info.flags & _PRESENT:
            names.append(info.name)
    return names
