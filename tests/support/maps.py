"""Maps for bpfstat to read."""

import ctypes  # noqa: TID251 (bpfskel has no code for the keys and values of others' maps.)
import math
import os
import struct
from contextlib import ExitStack

import numpy as np

from bpfskel import loaded
from bpfskel.maps import Map
from bpfskel.native import check_result, get_libbpf
from bpfstat.discover.maps.catalog import MapCatalog

from .discovery import Discovery

NO_PREALLOC, NO_COMMON_LRU = 1, 2


class OwnedMap(Map):
    """A map that the test owns, with integer keys."""

    def __init__(self, kind, size, name="", flags=0, key=8, value=8, inner=0):
        options = struct.pack("Q16xII", 32, inner, flags)  # struct bpf_map_create_opts
        map_type = loaded.MAP_TYPES.index(kind)
        arguments = map_type, (name or kind)[:15].encode(), key, value, size, options
        super().__init__(get_libbpf().bpf_map_create(*arguments))
        self.id, self.kind = loaded.get_map_info(self.fd).id, kind

    def encode_key(self, number):
        if self.kind in ("queue", "stack"):
            return None
        return (
            struct.pack("II", 32, number) if self.kind == "lpm_trie" else struct.pack("Q", number)
        )

    def insert(self, numbers, value=bytes(4096)):
        for number in numbers:
            check_result(
                get_libbpf().bpf_map_update_elem(
                    self.fd, self.encode_key(number), value, ctypes.c_long(0)
                )
            )
        return self

    def delete(self, numbers):
        for number in numbers:
            if key := self.encode_key(number):
                check_result(get_libbpf().bpf_map_delete_elem(self.fd, key))
            else:
                value_buffer = ctypes.create_string_buffer(8)
                check_result(
                    get_libbpf().bpf_map_lookup_and_delete_elem(self.fd, None, value_buffer)
                )

    def keys(self):
        """Return the keys without changing the eviction order of an LRU map."""
        numbers, key, next_key = set(), None, ctypes.create_string_buffer(8)
        while get_libbpf().bpf_map_get_next_key(self.fd, key, next_key) == 0:
            key = next_key.raw
            numbers.add(int.from_bytes(key, "little"))
        return numbers

    def fill(self, count):
        """Insert the first `count` numbers with one system call. Values are eight bytes."""
        numbers, batch_size = np.arange(count, dtype="u8").tobytes(), ctypes.c_uint32(count)
        check_result(
            get_libbpf().bpf_map_update_batch(
                self.fd, numbers, numbers, ctypes.byref(batch_size), None
            )
        )
        return self

    def count_by_batches(self, size=65536):
        keys, values = (ctypes.create_string_buffer(8 * size) for _ in range(2))
        total, start, end, status = 0, None, ctypes.byref(ctypes.c_uint64()), 0
        while status == 0:
            read_count = ctypes.c_uint32(size)
            arguments = start, end, keys, values, ctypes.byref(read_count), None
            status = get_libbpf().bpf_map_lookup_batch(self.fd, *arguments)
            total, start = total + read_count.value, end
        return total

    def pin(self, path):
        check_result(get_libbpf().bpf_obj_pin(self.fd, os.fsencode(path)))


class MapReader(ExitStack):
    """Runs the map catalog without an engine."""

    def __init__(self, iterators=True):
        super().__init__()
        self.discovery = self.enter_context(Discovery())
        self.catalog = self.enter_context(MapCatalog(iterators and bool(self.discovery.iterator)))

    def get_rows(self, buckets=1 << 16):
        self.discovery.run_pass()
        attachments = self.discovery.attachments
        self.catalog.refresh(
            self.discovery.catalog.programs, lambda i: attachments.get_labels(i)[0]
        )
        self.catalog.find_holders(math.inf)
        self.catalog.count_hash_tables(buckets)
        return {row.id: row for row in self.catalog.build_report().rows}
