"""Resolves `PATH:SYMBOL` to the file offset that a uprobe needs."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerSymSection
from elftools.elf.sections import SymbolTableSection

from bpfskel.indirect import resolve_ifunc_offset

from ..config.suggestions import format_suggestion
from ..errors import UserError

_GO_SECTIONS = {".gopclntab", ".go.buildinfo", ".note.go.buildid"}
# A return probe replaces the return address, which these functions save, use twice, or do not have.
_NO_PLAIN_RETURN = re.compile(r"_*((sig)?setjmp|vfork|(get|swap)context|start|clone3?)")
_IFUNC = "STT_LOOS"  # pyelftools' name for STT_GNU_IFUNC
_HIDDEN_VERSION = 0x8000


class _Symbol(NamedTuple):
    name: str
    version: str
    default: bool  # New programs link to this version.
    address: int
    indirect: bool


def locate_symbol(file_name: str, symbol: str) -> tuple[Path, int]:
    """Return the file and the offset of `name`, `name@VERSION` or `name@@VERSION`."""
    path = _find_file(file_name)
    name, _, version = symbol.replace("@@", "@").partition("@")
    if _NO_PLAIN_RETURN.fullmatch(name):
        raise UserError(f"a return probe on {name} would crash its callers; time another function")
    try:
        with path.open("rb") as file:
            elf = ELFFile(file)
            if _GO_SECTIONS & {section.name for section in elf.iter_sections()}:
                raise UserError(
                    f"{path} has Go code, whose stacks move, so a return probe would crash it; "
                    "use Go's own profiler"
                )
            function = _select_symbol(list(_iter_functions(elf)), name, version, path)
            offset = next(elf.address_offsets(function.address), None)
    except ELFError as error:
        raise UserError(f"{path} is not an ELF file ({error}); name a program or library") from None
    if function.indirect:
        offset = resolve_ifunc_offset(path, name, version or None)
    if offset is None:
        raise UserError(f"cannot resolve {symbol} to an offset in {path}; name its implementation")
    return path, offset


def _find_file(name: str) -> Path:
    """Resolve a path, a program on PATH, or a library name prefix, such as `libc`."""
    if Path(name).is_file():
        return Path(name).resolve()
    if "/" not in name:
        if program := shutil.which(name):
            return Path(program).resolve()
        cache = os.fsdecode(subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True).stdout)
        if library := re.search(rf"^\s{re.escape(name)}(\.\S+)? \(.*64.*\) => (.+)", cache, re.M):
            return Path(library[2]).resolve()
    raise UserError(f"no such file, program or library: {name!r}; give its full path")


def _iter_functions(elf: ELFFile) -> Iterator[_Symbol]:
    indexes = next((s for s in elf.iter_sections() if isinstance(s, GNUVerSymSection)), None)
    versions = {
        definition["vd_ndx"]: next(names).name
        for section in elf.iter_sections()
        if isinstance(section, GNUVerDefSection)
        for definition, names in section.iter_versions()
    }
    for table in elf.iter_sections():
        if not isinstance(table, SymbolTableSection):
            continue
        for symbol_index, symbol in enumerate(table.iter_symbols()):
            kind = symbol["st_info"]["type"]
            if kind in ("STT_FUNC", _IFUNC) and symbol["st_shndx"] != "SHN_UNDEF":
                is_dynamic = table.name == ".dynsym"
                index = indexes.get_symbol(symbol_index)["ndx"] if indexes and is_dynamic else 0
                index = index if isinstance(index, int) else 0
                version = versions.get(index & ~_HIDDEN_VERSION, "")
                default = not index & _HIDDEN_VERSION
                yield _Symbol(symbol.name, version, default, symbol["st_value"], kind == _IFUNC)


def _select_symbol(symbols: list[_Symbol], name: str, version: str, path: Path) -> _Symbol:
    candidates = [s for s in symbols if s.name == name]
    if not candidates:
        remedy = format_suggestion(name, {s.name for s in symbols}, "it may be inlined or stripped")
        raise UserError(f"{path} defines no function {name!r}; {remedy}")
    if version:
        matches = [s for s in candidates if s.version == version]
    else:
        matches = [s for s in candidates if s.default and s.version] or candidates
    if len({s.address for s in matches}) == 1:
        return matches[0]
    if versions := sorted({f"{name}@{s.version}" for s in candidates if s.version}):
        raise UserError(f"{path} has {name} as {' and '.join(versions)}; name one of these")
    if version:
        raise UserError(f"{path} has no versions of {name}; leave out @{version}")
    raise UserError(f"{path} has several functions called {name!r}; time one of their callers")
