"""Reads types from BTF."""

import ctypes
import struct
from collections.abc import Iterator
from ctypes import byref, c_uint32, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple, Self

from .closing import Closing
from .native import check_pointer, check_result, decode_text, get_libbpf

MARKER = "bpfstat_marker"  # the static function that marker.h adds to each of our objects

_HEADER = struct.Struct("III")
_SECTIONS = struct.Struct("4xI8xII")
_INT_SIGNED = 1 << 24


class TypeKind(IntEnum):
    INT = 1
    POINTER = 2
    ARRAY = 3
    STRUCT = 4
    ENUM = 6
    FUNC = 12
    DATASEC = 15


class _Type(NamedTuple):
    name: str
    kind: int
    length: int  # the number of members, values or parameters
    size_or_type: int
    data_address: int  # the address of the data after the header

    def get_entries(self, layout: str, count: int) -> list[tuple[int, ...]]:
        data = ctypes.string_at(self.data_address, struct.calcsize(layout) * count)
        return list(struct.iter_unpack(layout, data))


class Prototype(NamedTuple):
    name: str
    parameters: int


class Btf(Closing):
    def __init__(self, handle: c_void_p) -> None:
        self._handle = handle

    @classmethod
    def from_kernel(cls) -> Self:
        return cls(check_pointer(get_libbpf().btf__load_vmlinux_btf()))

    @classmethod
    def from_id(cls, btf_id: int) -> Self:
        return cls(check_pointer(get_libbpf().btf__load_from_kernel_by_id(btf_id)))

    def close(self) -> None:
        get_libbpf().btf__free(self._handle)

    def has_function(self, name: str) -> bool:
        return self.find_function_id(name) is not None

    def find_function_id(self, name: str) -> int | None:
        type_id = self._find_type(name, TypeKind.FUNC)
        return type_id if type_id > 0 else None

    def get_prototype(self, type_id: int) -> Prototype:
        function = self._get_type(type_id)
        return Prototype(function.name, self._get_type(function.size_or_type).length)

    def get_strings(self) -> bytes:
        """Return the string section, into which line information points."""
        data = check_pointer(get_libbpf().btf__raw_data(self._handle, byref(c_uint32()))).value or 0
        header_size, start, size = _SECTIONS.unpack(ctypes.string_at(data, _SECTIONS.size))
        return ctypes.string_at(data + header_size + start, size)

    def get_member_offsets(self, struct_name: str) -> dict[str, int]:
        """Return the byte offset of each member of a struct, or {} if it does not exist."""
        type_id = self._find_type(struct_name, TypeKind.STRUCT)
        return dict(self._iter_offsets(type_id, 0)) if type_id > 0 else {}

    def get_enum_values(self, name: str) -> dict[str, int]:
        enum = self._get_type(check_result(self._find_type(name, TypeKind.ENUM)))
        return {self._get_name(key): value for key, value in enum.get_entries("Ii", enum.length)}

    def get_struct_layout(self, name: str) -> Any:
        """Return a struct, or a section such as `.rodata`, in a form that `numpy.dtype` takes."""
        kind = TypeKind.DATASEC if name.startswith(".") else TypeKind.STRUCT
        return self._build_layout(check_result(self._find_type(name, kind)))

    def get_map_definitions(self) -> dict[str, dict[str, int]]:
        """Return the attributes, such as `type` and `key_size`, of each map in `.maps`, by name."""
        section = self._find_type(".maps", TypeKind.DATASEC)
        variables = self._get_members(self._get_type(section)) if section > 0 else []
        return {name: dict(self._iter_attributes(type_id)) for name, type_id, _ in variables}

    def _iter_attributes(self, type_id: int) -> Iterator[tuple[str, int]]:
        """A number is declared as a pointer to an array of that length, and a type as a pointer."""
        definition = self._get_type(self._resolve_type(type_id))
        members = self._get_members(definition) if definition.kind == TypeKind.STRUCT else []
        for name, member, _ in members:
            if (declared := self._get_type(member)).kind != TypeKind.POINTER:
                continue
            if name in ("key", "value"):
                size = get_libbpf().btf__resolve_size(self._handle, declared.size_or_type)
                yield f"{name}_size", size
            elif (target := self._get_type(declared.size_or_type)).kind == TypeKind.ARRAY:
                yield name, target.get_entries("III", 1)[0][2]

    def _build_layout(self, type_id: int) -> Any:
        btf_type = self._get_type(type_id)
        match btf_type.kind:
            case TypeKind.INT:
                [(encoding,)] = btf_type.get_entries("I", 1)
                return f"{'i' if encoding & _INT_SIGNED else 'u'}{btf_type.size_or_type}"
            case TypeKind.POINTER:
                return "u8"
            case TypeKind.ENUM:
                return f"u{btf_type.size_or_type}"
            case TypeKind.ARRAY:
                [(element, _, count)] = btf_type.get_entries("III", 1)
                return self._build_layout(element), (count,)
            case TypeKind.STRUCT | TypeKind.DATASEC:
                names, types, offsets = zip(*self._get_members(btf_type), strict=True)
                return {
                    "names": names,
                    "formats": [self._build_layout(member) for member in types],
                    "offsets": offsets,
                    "itemsize": btf_type.size_or_type,
                }
            case _:
                return self._build_layout(self._resolve_type(type_id))

    def _iter_offsets(self, type_id: int, base: int) -> Iterator[tuple[str, int]]:
        for name, member, offset in self._get_members(self._get_type(type_id)):
            if name:
                yield name, base + offset
            elif self._get_type(member).kind == TypeKind.STRUCT:
                yield from self._iter_offsets(member, base + offset)

    def _get_members(self, record: _Type) -> list[tuple[str, int, int]]:
        """Return the name, type and byte offset of each member or variable."""
        entries = record.get_entries("III", record.length)
        if record.kind == TypeKind.DATASEC:
            variables = ((self._get_type(variable), offset) for variable, offset, _ in entries)
            return [(var.name, var.size_or_type, offset) for var, offset in variables]
        # The top byte of an offset holds a bit field's width.
        return [(self._get_name(name), i, (bits & 0xFFFFFF) // 8) for name, i, bits in entries]

    def _find_type(self, name: str, kind: TypeKind) -> int:
        return int(get_libbpf().btf__find_by_name_kind(self._handle, name.encode(), int(kind)))

    def _resolve_type(self, type_id: int) -> int:
        return check_result(get_libbpf().btf__resolve_type(self._handle, type_id))

    def _get_name(self, offset: int) -> str:
        return decode_text(get_libbpf().btf__name_by_offset(self._handle, offset))

    def _get_type(self, type_id: int) -> _Type:
        address = check_pointer(get_libbpf().btf__type_by_id(self._handle, type_id)).value or 0
        name, info, size = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
        kind, length = info >> 24 & 0x1F, info & 0xFFFF
        return _Type(self._get_name(name), kind, length, size, address + _HEADER.size)
