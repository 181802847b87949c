"""Creates and updates bpfstat's own maps."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_long, c_uint32
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .native import Descriptor, check_result, get_libbpf

PERF_EVENT_ARRAY, CGROUP_ARRAY = 4, 8
_ARRAY, _READ_ONLY_FOR_PROGRAMS, _MMAPABLE = 2, 1 << 7, 1 << 10

Records = NDArray[np.void]


class _CreateOptions(ctypes.Structure):
    _fields_ = (("sz", ctypes.c_size_t), ("btf_and_inner_map", c_uint32 * 5), ("flags", c_uint32))


class Map(Descriptor):
    @classmethod
    def create_array(
        cls, name: str, layout: np.dtype[np.void], length: int, flags: int = _MMAPABLE
    ) -> Self:
        options = byref(_CreateOptions(sz=ctypes.sizeof(_CreateOptions), flags=flags))
        size = layout.itemsize
        return cls(get_libbpf().bpf_map_create(_ARRAY, name.encode(), 4, size, length, options))

    @classmethod
    def from_constants(cls, name: str, value: Records) -> Self:
        """Return a frozen array of one record, whose contents the verifier treats as constants."""
        array = cls.create_array(name, value.dtype, 1, _READ_ONLY_FOR_PROGRAMS)
        with ExitStack() as stack:
            stack.enter_context(array)
            key, data = byref(c_uint32(0)), value.tobytes()
            check_result(get_libbpf().bpf_map_update_elem(array.fd, key, data, c_long(0)))
            check_result(get_libbpf().bpf_map_freeze(array.fd))
            stack.pop_all()
        return array

    @classmethod
    def from_descriptors(cls, map_type: int, name: str, length: int) -> Self:
        return cls(get_libbpf().bpf_map_create(map_type, name.encode(), 4, 4, length, None))

    def put(self, index: int, value: Descriptor) -> None:
        """Store `value` at `index` of an array of perf events, cgroups or programs."""
        key, fd = byref(c_uint32(index)), byref(c_uint32(value.fd))
        check_result(get_libbpf().bpf_map_update_elem(self.fd, key, fd, c_long(0)))

    def remove(self, index: int) -> None:
        """Delete the element at `index`, if there is one."""
        get_libbpf().bpf_map_delete_elem(self.fd, byref(c_uint32(index)))

    def map_records(self, layout: np.dtype[np.void], length: int) -> Records:
        """Map the array's memory. Reading it, unlike a lookup, does not suppress kprobes."""
        return np.frombuffer(self.map_memory(layout.itemsize * length), layout)
