"""Runs the BPF programs that describe maps and count their entries."""

import logging
import struct
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from bpfskel.closing import Closing
from bpfskel.maps import Records
from bpfskel.native import Descriptor
from bpfskel.programs import Link, ProgramFd
from bpfskel.skeleton import Skeleton, get_enum_values, get_struct_layout

from ..kernel import get_running_kernel
from ..resource_errors import raise_if_resource_error, require_descriptors

log = logging.getLogger(__name__)

_QUERIES = ("bpfstat_map", "bpfstat_buckets")


class MapRecord(NamedTuple):
    """Mirrors `struct map_record`."""

    id: int
    type: int
    max_entries: int
    charged_pages: int = 0
    name: bytes = b""
    entries: int = -1  # negative if the kernel keeps no count


# For a single record, `struct` is ten times as fast as NumPy.
_RECORD = struct.Struct("4I16sq")
_QUERY = struct.Struct(f"IIQ{_RECORD.size}x")


def decode_map_record(records: Records, index: int) -> MapRecord:
    return MapRecord(*_RECORD.unpack_from(records.data, index * _RECORD.size))


class MapReader(Closing):
    """Loads whichever programs the kernel accepts: the iterator, the queries, both or neither."""

    def __init__(self, has_iterators: bool) -> None:
        self._stack = ExitStack()
        self._iterator: Link | None = None
        self._programs: dict[str, ProgramFd] = {}
        self._sources = get_enum_values("maps", "map_source")
        self._constants = get_enum_values("maps", "map_constant")
        for queries in (_QUERIES, ()) if has_iterators else (_QUERIES,):
            try:
                self._load_programs(has_iterators, queries)
                break
            except OSError as error:
                raise_if_resource_error(error)
                require_descriptors()
                log.debug("cannot load the programs that read maps: %s", str(error))

    def close(self) -> None:
        self._stack.close()
        self._query = np.empty(0, np.void)  # unmaps the array

    @property
    def supports_queries(self) -> bool:
        return bool(self._programs)

    def read_all_maps(self) -> Records | None:
        """Return a record of every map without opening any, or None if there is no iterator."""
        if not self._iterator:
            return None
        return np.frombuffer(self._iterator.iterate(), get_struct_layout("maps", "map_record"))

    def read_by_fd(self, open_map: Descriptor) -> MapRecord | None:
        return self._query_map("OPEN_MAP", open_map)

    def read_pinned(self, pin: Descriptor) -> MapRecord | None:
        """Describe the pinned map of an O_PATH descriptor, without opening it."""
        return self._query_map("PINNED_MAP", pin)

    def read_used_by(self, program: Descriptor, index: int) -> MapRecord | None:
        """Describe one of a program's maps, without opening it."""
        return self._query_map("MAP_OF_PROGRAM", program, index)

    def count_elements(self, hash_map: Descriptor, bucket_count: int) -> int:
        """Return the element count of an open hash map, or a negative value on failure."""
        runs = -(-bucket_count // self._constants["BUCKETS_PER_RUN"])
        return self._run_query("bpfstat_buckets", "OPEN_MAP", hash_map, 0, runs).entries

    def _query_map(self, source: str, file: Descriptor, index: int = 0) -> MapRecord | None:
        record = self._run_query("bpfstat_map", source, file, index) if self._programs else None
        return record if record and record.id else None

    def _run_query(
        self, program: str, source: str, file: Descriptor, index: int, runs: int = 1
    ) -> MapRecord:
        _QUERY.pack_into(self._query.data, 0, file.fd, self._sources[source], index)
        self._programs[program].run(runs)
        return MapRecord(*_RECORD.unpack_from(self._query.data, _QUERY.size - _RECORD.size))

    def _load_programs(self, has_iterators: bool, queries: tuple[str, ...]) -> None:
        require_descriptors()
        iterator = "bpfstat_sums" if get_running_kernel().sums_map_elements else "bpfstat_maps"
        with ExitStack() as stack, Skeleton("maps") as skeleton:
            skeleton.keep_only(*queries, *[iterator] * has_iterators)
            skeleton.set_constants({"may_read_kernel": bool(queries)})
            layout = get_struct_layout("maps", "map_query")
            query = skeleton.create_array("queries", "bpfstat_query", layout)
            skeleton.load()
            programs = {name: stack.enter_context(skeleton.get_program(name)) for name in queries}
            if has_iterators:
                with skeleton.get_program(iterator) as program:
                    self._iterator = stack.enter_context(program.attach_iterator())
            self._programs, self._query, self._stack = programs, query, stack.pop_all()
