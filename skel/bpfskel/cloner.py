"""Clones a tracing program, since the kernel binds each instance to one target."""

import ctypes
import struct
from collections.abc import Mapping
from ctypes import addressof, byref, c_size_t, c_uint32, c_void_p
from itertools import chain

from . import loaded
from .maps import Map
from .native import Descriptor, get_libbpf
from .programs import ProgramFd
from .skeleton import Skeleton

_TRACING = loaded.PROGRAM_TYPES.index("tracing")
_LICENSE = b"Dual MIT/GPL"
_INSTRUCTION = struct.Struct("Hxxi")  # the opcode with the registers, and the immediate
# The opcode and the source register identify loads of a map or its value, and subprogram calls.
_OP_MASK, _MAP_LOADS, _CALL = 0xF0FF, (0x1018, 0x2018), 0x1085


class _LoadOptions(ctypes.Structure):
    _fields_ = (
        ("sz", c_size_t),
        ("attempts", c_uint32),
        ("expected_attach_type", c_uint32),
        ("prog_btf_fd", c_uint32),
        ("flags_device_and_version", c_uint32 * 3),
        ("attach_btf_id", c_uint32),
        ("attach_prog_fd", c_uint32),
        ("attach_btf_obj_fd", c_uint32),
        ("fd_array", c_void_p),
        ("func_info", c_void_p),
        ("func_info_cnt", c_uint32),
        ("func_info_rec_size", c_uint32),
        ("line_info", c_void_p * 2),
        ("log_level", c_uint32),
        ("log_size", c_uint32),
        ("log_buf", c_void_p),
    )


class ProgramCloner:
    """Copies a program of a loaded object, which must stay open. Copies share its maps and BTF."""

    def __init__(self, skeleton: Skeleton, name: str) -> None:
        self._log, self._name, image = skeleton.log, name, skeleton.get_program_image(name)
        self._code, code = image.code, list(enumerate(_INSTRUCTION.iter_unpack(image.code)))
        self._map_loads = {
            i: image.map_names[fd] for i, (opcode, fd) in code if opcode & _OP_MASK in _MAP_LOADS
        }
        self._options = _LoadOptions(
            sz=ctypes.sizeof(_LoadOptions),
            expected_attach_type=image.attach_type,
            log_buf=skeleton.log.address,
            log_size=skeleton.log.size,
        )
        starts = {0, *(i + 1 + imm for i, (opcode, imm) in code if opcode & _OP_MASK == _CALL)}
        with skeleton.get_program(name) as original:
            records = zip(sorted(starts), loaded.get_function_types(original.fd), strict=True)
        self._func_info = (c_uint32 * (2 * len(starts)))(*chain.from_iterable(records))
        self._options.prog_btf_fd = image.btf_fd
        self._options.func_info = addressof(self._func_info)
        self._options.func_info_cnt = len(starts)
        self._options.func_info_rec_size = 2 * ctypes.sizeof(c_uint32)

    def load(self, target: Descriptor, function_id: int, own_maps: Mapping[str, Map]) -> ProgramFd:
        """Load a copy for `function_id` of `target`. `own_maps` replaces shared maps by name."""
        words = (c_uint32 * (len(self._code) // 4)).from_buffer_copy(self._code)
        for index, name in self._map_loads.items():
            if name in own_maps:
                words[2 * index + 1] = own_maps[name].fd
        options, instruction_count = self._options, c_size_t(len(words) // 2)
        options.attach_prog_fd, options.attach_btf_id = target.fd, function_id
        fd = get_libbpf().bpf_prog_load(
            _TRACING, self._name.encode(), _LICENSE, words, instruction_count, byref(options)
        )
        return ProgramFd(self._log.check_result(fd, self._name))
