"""Opens, configures and loads compiled BPF objects."""

import ctypes
import fcntl
import os
from collections.abc import Iterator, Mapping
from ctypes import byref, c_char, c_char_p, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .btf import Btf
from .closing import Closing
from .maps import Map, Records
from .native import Descriptor, check_pointer, check_result, decode_text, get_libbpf
from .programs import ProgramFd
from .verifier import Log

OBJECTS = Path(__file__).with_name("objects")
CONSTANTS = ".rodata"  # the name of both the section and its map
# This file status flag marks the descriptors of programs that this process loaded. It has no effect
# on a program, and other processes can read it in fdinfo.
LOADER_FLAG = os.O_APPEND


class _OpenOptions(ctypes.Structure):
    _fields_ = (
        ("sz", c_size_t),
        ("object_name", c_char_p),
        ("unused", c_uint64 * 5),
        ("kernel_log_buf", c_void_p),
        ("kernel_log_size", c_size_t),
    )


class ProgramImage(NamedTuple):
    code: bytes
    attach_type: int
    btf_fd: int
    map_names: Mapping[int, str]  # by descriptor


class ProbeLink(Closing):
    """A kprobe or uprobe that libbpf has attached."""

    def __init__(self, address: int | None) -> None:
        self._link = check_pointer(address)

    def close(self) -> None:
        link, self._link = self._link, c_void_p()
        get_libbpf().bpf_link__destroy(link)


class Skeleton(Closing):
    """An open BPF object. Programs and maps taken from it have their own descriptors."""

    def __init__(self, name: str, directory: Path = OBJECTS) -> None:
        self._name, self._directory = name, directory
        self.log = Log()
        options = _OpenOptions(
            sz=ctypes.sizeof(_OpenOptions),
            object_name=name.encode(),
            kernel_log_buf=self.log.address,
            kernel_log_size=self.log.size,
        )
        path = directory / f"{name}.bpf.o"
        path.stat()  # for an error that names the file
        self._object = check_pointer(
            get_libbpf().bpf_object__open_file(os.fsencode(path), byref(options))
        )
        self._programs = dict(self._iter_handles("program"))
        # libbpf prefixes the name of a section's map with the truncated object name.
        self._maps = {key[max(key.find("."), 0) :]: m for key, m in self._iter_handles("map")}

    def close(self) -> None:
        get_libbpf().bpf_object__close(self._object)
        self.log.close()

    @property
    def btf(self) -> Btf:
        """The object's types. They belong to it, so do not close them."""
        return Btf(check_pointer(get_libbpf().bpf_object__btf(self._object)))

    def set_constants(self, values: Mapping[str, Any]) -> Records:
        """Set read-only globals, which the verifier treats as constants. Return a copy of all."""
        size = c_size_t()
        address = check_pointer(
            get_libbpf().bpf_map__initial_value(self._maps[CONSTANTS], byref(size))
        )
        memory = memoryview((c_char * size.value).from_address(address.value or 0))
        layout = get_struct_layout(self._name, CONSTANTS, self._directory)
        constants = np.frombuffer(memory, layout, count=1)
        for name, value in values.items():
            constants[name] = value
        return constants.copy()

    def use_map(self, name: str, existing: Map) -> None:
        check_result(get_libbpf().bpf_map__reuse_fd(self._maps[name], existing.fd))

    def create_array(
        self, name: str, kernel_name: str, layout: np.dtype[np.void], length: int = 1
    ) -> Records:
        """Create the array for a SHARED_ARRAY, and return its memory."""
        with Map.create_array(kernel_name, layout, length) as array:
            self.use_map(name, array)
            return array.map_records(layout, length)

    def keep_only(self, *programs: str) -> None:
        for name, program in self._programs.items():
            check_result(get_libbpf().bpf_program__set_autoload(program, name in programs))

    def set_attach_target(
        self, program: str, function: str, target: Descriptor | None = None
    ) -> None:
        """Set the attach target to `function` of the BPF program `target`, or of the kernel."""
        fd = target.fd if target else 0
        handle = self._programs[program]
        check_result(get_libbpf().bpf_program__set_attach_target(handle, fd, function.encode()))

    def load(self) -> None:
        self.log.check_result(get_libbpf().bpf_object__load(self._object), self._name)

    def get_program(self, name: str) -> ProgramFd:
        fd = check_result(get_libbpf().bpf_program__fd(self._programs[name]))
        fcntl.fcntl(fd, fcntl.F_SETFL, LOADER_FLAG)
        return ProgramFd(os.dup(fd))

    def get_map(self, name: str) -> Map:
        return Map(os.dup(check_result(get_libbpf().bpf_map__fd(self._maps[name]))))

    def attach_kprobe(self, name: str, function: str, on_return: bool) -> ProbeLink:
        program = self._programs[name]
        return ProbeLink(
            get_libbpf().bpf_program__attach_kprobe(program, on_return, function.encode())
        )

    def attach_uprobe(
        self, name: str, path: Path, offset: int, pid: int, on_return: bool
    ) -> ProbeLink:
        """Attach at `offset` in the file `path`. A `pid` of -1 selects every process."""
        target = os.fsencode(path), c_size_t(offset)
        program = self._programs[name]
        return ProbeLink(get_libbpf().bpf_program__attach_uprobe(program, on_return, pid, *target))

    def get_program_image(self, name: str) -> ProgramImage:
        """Return a program as it was passed to the kernel. The object owns its descriptors."""
        library, program = get_libbpf(), self._programs[name]
        size = 8 * library.bpf_program__insn_cnt(program)
        return ProgramImage(
            code=ctypes.string_at(check_pointer(library.bpf_program__insns(program)), size),
            attach_type=library.bpf_program__expected_attach_type(program),
            btf_fd=check_result(library.bpf_object__btf_fd(self._object)),
            map_names={library.bpf_map__fd(handle): name for name, handle in self._maps.items()},
        )

    def _iter_handles(self, kind: str) -> Iterator[tuple[str, c_void_p]]:
        get_next = getattr(get_libbpf(), f"bpf_object__next_{kind}")
        get_name = getattr(get_libbpf(), f"bpf_{kind}__name")
        handle = c_void_p()
        while handle := c_void_p(get_next(self._object, handle)):
            yield decode_text(get_name(handle)), handle


@cache
def get_struct_layout(
    object_name: str, type_name: str, directory: Path = OBJECTS
) -> np.dtype[np.void]:
    """Return a record's layout, from the BTF of the object that defines it."""
    with Skeleton(object_name, directory) as skeleton:
        layout: np.dtype[np.void] = np.dtype(skeleton.btf.get_struct_layout(type_name))
        return layout


@cache
def get_enum_values(object_name: str, type_name: str) -> dict[str, int]:
    """Return an enum's values, from the BTF of the object that defines it."""
    with Skeleton(object_name) as skeleton:
        return skeleton.btf.get_enum_values(type_name)
