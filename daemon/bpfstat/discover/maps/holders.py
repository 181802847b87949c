"""Finds the pins and processes that hold maps, without opening any map."""

import math
import mmap
import os
import time
from collections.abc import Collection, Generator, Iterator
from typing import NamedTuple

from bpfskel import loaded
from bpfskel.closing import Closing
from bpfskel.native import Descriptor

from ...text import sanitize_label
from ..finders.pins import iter_pins
from ..finders.processes import PROCESS_NAME, get_owner_name, list_pids, read_comm
from ..resource_errors import raise_if_resource_error, suppress_unless_resource_error
from .reader import MapReader, MapRecord

# A loader pins a map after a delay, and a process can pass its descriptor to another.
_SECOND_SEARCH_SECONDS, _REPEAT_SECONDS = 20, 300


class Holder(NamedTuple):
    record: MapRecord
    owner: str  # the holding process, or else the pin's top-level directory
    pin_name: str = ""

    def get_pinned_name(self, prefix: str) -> str | None:
        """Loaders pin a map under its full name, even those that emit no map definitions in BTF."""
        return self.pin_name if self.pin_name.startswith(prefix) else None


class Holders(Closing):
    def __init__(self, reader: MapReader) -> None:
        self._reader = reader
        self._requests: dict[int, bool] = {}  # by map id: whether to find its process too
        self._due_at = math.inf
        self._has_new_request = self._has_searched = False
        self._pass: Generator[None, None, dict[int, Holder]] | None = None
        self.results: dict[int, Holder] = {}

    def close(self) -> None:
        self._pass = None

    def request_search(self, map_ids: Collection[int], find_process: bool) -> None:
        for map_id in map_ids:
            if self._requests.get(map_id, -1) < find_process:
                self._due_at, self._has_new_request = 0.0, True
            self._requests[map_id] = find_process

    def forget(self, map_ids: Collection[int]) -> None:
        for map_id in map_ids:
            self._requests.pop(map_id, None)
            self.results.pop(map_id, None)

    def run_search(self, max_seconds: float) -> set[int]:
        """Start or resume a due search, and return the ids of the maps whose holder changed."""
        started_at = time.monotonic()
        if self._pass is None:
            if started_at < self._due_at or not self._requests:
                return set()
            # The maps of the first search are mostly old, so they need no second one.
            repeat_soon, self._has_searched = self._has_new_request and self._has_searched, True
            self._due_at = started_at + (_SECOND_SEARCH_SECONDS if repeat_soon else _REPEAT_SECONDS)
            self._pass, self._has_new_request = self._run_pass(dict(self._requests)), False
        try:
            while time.monotonic() - started_at < max_seconds:
                next(self._pass)
            return set()
        except OSError:
            self._pass, self._due_at = None, 0.0
            raise
        except StopIteration as stop:
            holders = {i: holder for i, holder in stop.value.items() if i in self._requests}
            previous, self.results, self._pass = self.results, holders, None
            return {map_id for map_id, _ in holders.items() ^ previous.items()}

    def _run_pass(self, requests: dict[int, bool]) -> Generator[None, None, dict[int, Holder]]:
        """Yield wherever the search can be suspended."""
        holders = {}
        for holder in self._scan_pins():
            if holder:
                holders[holder.record.id] = holder
            yield
        for holder in _scan_processes({i for i, find_process in requests.items() if find_process}):
            if holder:
                map_id = holder.record.id
                holders[map_id] = holders.get(map_id, holder)._replace(owner=holder.owner)
            yield
        return holders

    def _scan_pins(self) -> Iterator[Holder | None]:
        for path, owner in iter_pins() if self._reader.supports_queries else ():
            record = None
            with suppress_unless_resource_error(), Descriptor(os.open(path, os.O_PATH)) as pin:
                record = self._reader.read_pinned(pin)
            pin_name = sanitize_label(path.name)
            yield record and Holder(record._replace(entries=-1), sanitize_label(owner), pin_name)


def find_own_map_ids() -> set[int]:
    """Return the maps that this process, or another visible bpfstat, has a descriptor of.

    A name proves nothing, since any loader can use bpfstat's map names.
    """
    map_ids = set()
    for pid in list_pids():
        with suppress_unless_resource_error():
            if pid == os.getpid() or read_comm(pid) == PROCESS_NAME:
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with suppress_unless_resource_error():
                        if map_id := loaded.read_fdinfo(fd, pid).get("map_id"):
                            map_ids.add(int(map_id))
    return map_ids


def _scan_processes(missing: set[int]) -> Iterator[Holder | None]:
    # A recent process is most likely to have created a new map.
    for pid in sorted(list_pids(), reverse=True):
        if not missing:
            return
        name = ""
        with suppress_unless_resource_error():
            for fd in os.listdir(f"/proc/{pid}/fd"):
                record = _read_map_fdinfo(pid, fd)
                if record and record.id in missing:
                    name = name or sanitize_label(get_owner_name(pid))
                    missing.remove(record.id)
                    yield Holder(record, name)
                yield None
        yield None


def _read_map_fdinfo(pid: int, fd: str) -> MapRecord | None:
    try:
        if os.readlink(f"/proc/{pid}/fd/{fd}") == "anon_inode:bpf-map":
            fields = loaded.read_fdinfo(fd, pid)
            # The process may have reused the descriptor by now.
            if "map_type" in fields:
                map_type, max_entries = int(fields["map_type"]), int(fields["max_entries"])
                pages = int(fields["memlock"]) // mmap.PAGESIZE
                return MapRecord(int(fields["map_id"]), map_type, max_entries, pages)
    except OSError as error:
        raise_if_resource_error(error)
    return None
