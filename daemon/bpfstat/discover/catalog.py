"""Tracks the loaded programs."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache

from bpfskel import loaded
from bpfskel.btf import MARKER, Btf
from bpfskel.loaded import ObjectKind

from ..model.program import Program
from .iterators import ProgramIterator
from .resource_errors import suppress_unless_resource_error

Code = tuple[tuple[int, int], ...]  # the start and end address of each function

_OWN_PREFIX = "bpfstat_"
_PROBE_MAP_NAME = re.compile("probe_([0-9a-f]+)")


def get_probe_map_name(target_id: int) -> str:
    """Encode `target_id` in the map name, from which other bpfstats identify a probe's target."""
    return f"probe_{target_id:x}"


class Catalog:
    """Holds no descriptors, so it keeps no program loaded."""

    def __init__(self, iterator: ProgramIterator | None) -> None:
        self._iterator = iterator
        self.programs: dict[int, Program] = {}
        self.code: dict[int, Code] = {}  # empty tuples if the kernel hides addresses

    def refresh(self) -> tuple[list[Program], list[Program]]:
        """Return the programs loaded and those unloaded since the previous call.

        If descriptors or memory run out, raises OSError and leaves the catalog unchanged.
        """
        iterator = self._iterator
        sleepable_by_id: Mapping[int, int | None] = (
            iterator.read_sleepable_flags()
            if iterator
            else dict.fromkeys(loaded.iter_ids(ObjectKind.PROGRAM))
        )
        new_ids = sorted(sleepable_by_id.keys() - self.programs.keys())
        get_array_ids = cache(iterator.read_program_arrays) if iterator else set[int]
        added = list(_read_programs(new_ids, sleepable_by_id, get_array_ids))
        removed = [self.programs.pop(i) for i in self.programs.keys() - sleepable_by_id.keys()]
        for program in removed:
            del self.code[program.id]
        for program, code in added:
            self.programs[program.id], self.code[program.id] = program, code
        return [program for program, _ in added], removed

    def count_probes(self) -> Counter[int | None]:
        """Return the number of references that any bpfstat's probes hold on each program."""
        return Counter(program.probe_target_id for program in self.programs.values())

    def get_owned_ids(self) -> set[int]:
        """Return the ids of the programs that have a reference other than a bpfstat probe."""
        probe_counts = self.count_probes()
        references = self._iterator.read_reference_counts() if self._iterator else {}
        return {i for i, count in references.items() if count > probe_counts[i]}


def _read_programs(
    program_ids: Iterable[int],
    sleepable: Mapping[int, int | None],
    get_array_ids: Callable[[], Container[int]],
) -> Iterator[tuple[Program, Code]]:
    """Skip programs that are unloaded, or have no info because their offload device is removed."""
    # The programs of one object share their BTF and have consecutive ids, so one copy is cached.
    with ExitStack() as btf_stack:
        btf_id, btf = 0, None
        for program_id in program_ids:
            with (
                suppress_unless_resource_error(),
                loaded.open_by_id(ObjectKind.PROGRAM, program_id) as fd,
            ):
                info = loaded.get_program_info(fd.fd)
                if info.main_type_id and info.btf_id != btf_id:
                    new_btf = Btf.from_id(info.btf_id)
                    btf_stack.close()
                    btf_id, btf = info.btf_id, btf_stack.enter_context(new_btf)
                program_btf = btf if info.main_type_id else None
                is_sleepable = sleepable.get(program_id)
                yield _build_program(info, program_btf, is_sleepable, get_array_ids), info.code


def _build_program(
    info: loaded.ProgramInfo,
    btf: Btf | None,
    sleepable: int | None,
    get_array_ids: Callable[[], Container[int]],
) -> Program:
    function, parameter_count = btf.get_prototype(info.main_type_id) if btf else ("", 1)
    may_be_truncated = len(info.name) in (0, loaded.TRUNCATED_NAME_LENGTH)
    name = function if function and may_be_truncated else info.name
    is_own = name.startswith(_OWN_PREFIX) and btf is not None and btf.has_function(MARKER)
    return Program(
        id=info.id,
        name=name or f"unnamed_{info.tag[:8]}",
        type=info.type,
        tag=info.tag,
        loaded_at=info.loaded_at,
        memory=info.memory,
        jited=info.jited,
        function=function,
        function_id=info.main_type_id,
        parameters=parameter_count,
        program_arrays=() if is_own else tuple(i for i in info.map_ids if i in get_array_ids()),
        maps=info.map_ids,
        btf_id=info.btf_id,
        attaches_to=info.attaches_to,
        sleepable=None if sleepable is None else bool(sleepable),
        own=is_own,
        probe_target_id=_find_probe_target(info) if is_own and info.type == "tracing" else None,
    )


def _find_probe_target(info: loaded.ProgramInfo) -> int | None:
    for map_id in info.map_ids:
        with loaded.open_by_id(ObjectKind.MAP, map_id) as descriptor:
            if match := _PROBE_MAP_NAME.fullmatch(loaded.get_map_info(descriptor.fd).name):
                return int(match[1], 16)
    return None
